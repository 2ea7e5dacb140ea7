//! The topology as a picture: sockets on the left, one row for each device, NVLinks on the right.

use super::hierarchy::{self, Node, Socket};
use super::model::{Kind, PciPath, Topology};
use crate::terminal::count;

const MARGIN: usize = 24;
const GAP: usize = 36;
const SOCKET_WIDTH: usize = 150;
const SWITCH_WIDTH: usize = 96;
const DEVICE_WIDTH: usize = 270;

const INK: &str = "#1f2933";
const FAINT: &str = "#52606d";
const WIRE: &str = "#9aa5b1";
const GREEN: &str = "#3f8f29";
const AMBER: &str = "#c77700";
const RED: &str = "#cf2e2e";

pub(super) fn draw(topology: &Topology) -> String {
    let sockets = hierarchy::sockets(topology);
    let levels = sockets
        .iter()
        .flat_map(|socket| &socket.children)
        .map(depth)
        .max();
    let mut picture = Picture {
        topology,
        slow: topology.slow_routes(),
        device_x: column(levels.unwrap_or(0)),
        rows: vec![0; topology.devices.len()],
        y: 60,
        wires: Vec::new(),
        shapes: Vec::new(),
    };
    let title = format!(
        "{}, {}",
        count(topology.gpus().count(), "GPU"),
        count(topology.nics().count(), "NIC")
    );
    picture.text(MARGIN, 36, 17, INK, &title);
    picture.sockets(&sockets);
    let right = picture.nvlinks();
    let width = right.max(picture.legend()) + MARGIN;
    let height = picture.y + MARGIN;
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width}\" height=\"{height}\" \
         viewBox=\"0 0 {width} {height}\" font-family=\"Helvetica, Arial, sans-serif\">\n\
         <title>{title}</title>\n<rect width=\"100%\" height=\"100%\" fill=\"#fff\"/>\n{}\n{}\n</svg>\n",
        picture.wires.join("\n"),
        picture.shapes.join("\n"),
    )
}

fn depth(node: &Node) -> usize {
    match node {
        Node::Device(_) => 0,
        Node::Bridge { children, .. } => 1 + children.iter().map(depth).max().unwrap_or(0),
    }
}

/// The left edge of what hangs `level` switches below a socket.
fn column(level: usize) -> usize {
    MARGIN + SOCKET_WIDTH + GAP + level * (SWITCH_WIDTH + GAP)
}

struct Picture<'a> {
    topology: &'a Topology,
    slow: Vec<(usize, usize, PciPath)>,
    device_x: usize,
    /// The middle of each device's box.
    rows: Vec<usize>,
    /// The top of the next row.
    y: usize,
    /// Drawn first, so that boxes cover their ends.
    wires: Vec<String>,
    shapes: Vec<String>,
}

impl Picture<'_> {
    fn sockets(&mut self, sockets: &[Socket]) {
        let mut middles: Vec<usize> = Vec::new();
        for socket in sockets {
            let height = 30 + 15 * socket.detail.len();
            let rows = socket.children.len() + socket.children.iter().map(depth).sum::<usize>();
            let padding = if rows < 2 { 16 } else { 0 };
            self.y += padding;
            let middle = self.branches(&socket.children, 0);
            self.y += 20 + padding;

            let top = middle - height / 2;
            self.frame(MARGIN, top, SOCKET_WIDTH, height, "#e4e7eb", FAINT);
            self.text(MARGIN + 10, top + 20, 14, INK, &socket.title);
            for (line, detail) in socket.detail.iter().enumerate() {
                let y = top + 36 + 15 * line;
                self.text(MARGIN + 10, y, 11, FAINT, &shorten(detail, 22));
            }
            middles.push(middle);
        }
        if let [top, .., bottom] = middles[..] {
            let path = format!("M{} {top}V{bottom}", MARGIN + SOCKET_WIDTH / 2);
            self.wire(&path, if self.crosses_sockets() { RED } else { WIRE });
        }
    }

    fn crosses_sockets(&self) -> bool {
        self.slow.iter().any(|&(.., path)| path == PciPath::Sockets)
    }

    /// Draws `nodes` and their wires to a parent, and returns the height at which that belongs.
    fn branches(&mut self, nodes: &[Node], level: usize) -> usize {
        let middles: Vec<_> = nodes.iter().map(|node| self.node(node, level)).collect();
        let parent = middles
            .first()
            .unwrap_or(&self.y)
            .midpoint(*middles.last().unwrap_or(&self.y));
        let mut wires = Vec::new();
        for (node, middle) in nodes.iter().zip(middles) {
            let leaves = |&(a, b, _): &_| node.contains(a) != node.contains(b);
            let end = match node {
                Node::Device(_) => self.device_x,
                Node::Bridge { .. } => column(level),
            };
            let (start, bend) = (column(level) - GAP, GAP / 2);
            let path = format!("M{start} {parent}h{bend}V{middle}H{end}");
            wires.push((self.slow.iter().any(leaves), path));
        }
        // Wires share their first stretch, where a slow one must end up on top.
        wires.sort_by_key(|&(is_slow, _)| is_slow);
        for (is_slow, path) in wires {
            self.wire(&path, if is_slow { AMBER } else { WIRE });
        }
        parent
    }

    fn node(&mut self, node: &Node, level: usize) -> usize {
        match node {
            Node::Device(index) => self.device(*index),
            Node::Bridge { reach, children } => {
                let middle = self.branches(children, level + 1);
                let (x, name) = (column(level), hierarchy::bridge_name(*reach));
                self.frame(x, middle - 13, SWITCH_WIDTH, 26, "#f5f7fa", WIRE);
                self.text(x + 12, middle + 4, 12, FAINT, name);
                self.y += 6;
                middle
            }
        }
    }

    fn device(&mut self, index: usize) -> usize {
        let topology = self.topology;
        let device = &topology.devices[index];
        let (x, top) = (self.device_x, self.y);
        let nearest = topology
            .nearest_nic(index)
            .filter(|_| device.kind == Kind::Gpu);
        let height = if nearest.is_some() { 42 } else { 26 };
        let (fill, stroke, state) = match device.kind {
            Kind::Gpu => ("#e8f5e0", GREEN, None),
            Kind::Nic => ("#e3f0fc", "#2f72b8", None),
            Kind::DownNic => ("#f5f7fa", WIRE, Some("down")),
        };
        self.frame(x, top, DEVICE_WIDTH, height, fill, stroke);
        let label = [Some(device.name.as_str()), state, device.model.as_deref()];
        let label: Vec<_> = label.into_iter().flatten().collect();
        self.text(x + 10, top + 18, 13, INK, &shorten(&label.join(" · "), 34));
        if let Some((nic, path)) = nearest {
            let (colour, verdict) = match path {
                PciPath::Sockets => (RED, ", slowest"),
                _ if path.is_slow() => (AMBER, ", slow"),
                _ => (FAINT, ""),
            };
            let nic = shorten(&topology.devices[nic].name, 16);
            let note = format!("nearest NIC: {nic} ({}{verdict})", path.code());
            self.text(x + 10, top + 34, 11, colour, &note);
        }
        self.y += height + 6;
        self.rows[index] = top + height / 2;
        self.rows[index]
    }

    /// Draws one bar where all GPUs are joined alike, and otherwise an arc for each joined pair.
    /// Returns the right edge.
    fn nvlinks(&mut self) -> usize {
        let topology = self.topology;
        let edge = self.device_x + DEVICE_WIDTH;
        if let Some(links) = topology.uniform_nvlinks() {
            let rows: Vec<_> = topology.gpus().map(|gpu| self.rows[gpu]).collect();
            for row in &rows {
                self.wire(&format!("M{edge} {row}h{GAP}"), GREEN);
            }
            let top = rows.iter().min().map_or(0, |row| row - 13);
            let bottom = rows.iter().max().map_or(0, |row| row + 13);
            self.frame(edge + GAP, top, 74, bottom - top, "#e8f5e0", GREEN);
            let (x, middle) = (edge + GAP + 9, top.midpoint(bottom));
            self.text(x, middle - 12, 14, INK, "NVLink");
            self.text(x, middle + 5, 11, FAINT, &count(links as usize, "link"));
            self.text(x, middle + 19, 11, FAINT, "all to all");
            return edge + GAP + 74;
        }

        let arcs: Vec<_> = topology
            .gpu_pairs()
            .filter(|(.., link)| link.nvlinks > 0)
            .collect();
        let mut right = edge;
        for &(a, b, link) in &arcs {
            let (from, to) = (self.rows[a], self.rows[b]);
            let pull = edge + 30 + from.abs_diff(to) / 2;
            let apex = edge + (pull - edge) * 3 / 4;
            let thickness = 1 + link.nvlinks.min(4);
            self.wires.push(format!(
                "<path d=\"M{edge} {from}C{pull} {from} {pull} {to} {edge} {to}\" fill=\"none\" \
                 stroke=\"{GREEN}\" stroke-width=\"{thickness}\" opacity=\".8\"/>"
            ));
            // In a dense mesh labels would cover each other; thickness tells the counts there.
            if arcs.len() <= 8 {
                let label = format!("NV{}", link.nvlinks);
                self.text(apex + 7, from.midpoint(to) + 4, 11, GREEN, &label);
            }
            right = right.max(apex + 40);
        }
        right
    }

    /// Explains the colours that were used, and returns the right edge.
    fn legend(&mut self) -> usize {
        let has_nvlinks = self.topology.gpu_pairs().any(|(.., link)| link.nvlinks > 0);
        let entries = [
            (WIRE, "PCIe", true),
            (GREEN, "NVLink", has_nvlinks),
            (AMBER, "slow: through a host bridge", !self.slow.is_empty()),
            (RED, "slowest: between sockets", self.crosses_sockets()),
        ];
        let mut x = MARGIN;
        for (colour, meaning, _) in entries.into_iter().filter(|&(.., used)| used) {
            self.wire(&format!("M{x} {}h26", self.y), colour);
            self.text(x + 32, self.y + 4, 11, FAINT, meaning);
            x += 52 + 6 * meaning.len();
        }
        x
    }

    /// Slow wires also differ in weight, for readers who cannot tell the colours apart.
    fn wire(&mut self, path: &str, colour: &str) {
        let (width, dashes) = match colour {
            RED => (4, " stroke-dasharray=\"7 4\""),
            AMBER => (4, ""),
            _ => (2, ""),
        };
        self.wires.push(format!("<path d=\"{path}\" fill=\"none\" stroke=\"{colour}\" stroke-width=\"{width}\"{dashes}/>"));
    }

    fn frame(&mut self, x: usize, y: usize, width: usize, height: usize, fill: &str, stroke: &str) {
        self.shapes.push(format!(
            "<rect x=\"{x}\" y=\"{y}\" width=\"{width}\" height=\"{height}\" rx=\"5\" fill=\"{fill}\" stroke=\"{stroke}\"/>"
        ));
    }

    fn text(&mut self, x: usize, y: usize, size: usize, colour: &str, text: &str) {
        let text = text
            .replace('&', "&amp;")
            .replace('<', "&lt;")
            .replace('>', "&gt;");
        self.shapes.push(format!(
            "<text x=\"{x}\" y=\"{y}\" font-size=\"{size}\" fill=\"{colour}\">{text}</text>"
        ));
    }
}

fn shorten(text: &str, limit: usize) -> String {
    if text.chars().count() > limit {
        format!("{text:.0$}…", limit - 1)
    } else {
        text.to_owned()
    }
}

//! The results as a picture: time against size, both on logarithmic scales.

use itertools::Itertools;

const WIDTH: f64 = 760.0;
const HEIGHT: f64 = 440.0;
const LEFT: f64 = 70.0;
const RIGHT: f64 = 550.0;
const TOP: f64 = 50.0;
const BOTTOM: f64 = 390.0;

const INK: &str = "#1f2933";
const GRID: &str = "#e4e7eb";
const COLOURS: [&str; 8] = [
    "#1f6fb2", "#c77700", "#3f8f29", "#cf2e2e", "#7b4fb5", "#12857f", "#8a5a2b", "#52606d",
];
const DASHES: [&str; 3] = ["none", "7 4", "2 3"];

/// A contender's name, and its microseconds at each size in bytes.
pub(super) type Line = (String, Vec<(usize, f64)>);

pub(super) fn draw(title: &str, lines: &[Line]) -> String {
    let points = || lines.iter().flat_map(|(_, points)| points);
    let sizes = span(points().map(|it| (it.0 as f64).log2()));
    let times = span(points().map(|it| it.1.log10()));
    let x = |power: f64| LEFT + (power - sizes.0) / (sizes.1 - sizes.0) * (RIGHT - LEFT);
    let y = |power: f64| BOTTOM - (power - times.0) / (times.1 - times.0) * (BOTTOM - TOP);
    let rule = |(x1, y1): (f64, f64), (x2, y2): (f64, f64)| {
        format!(r#"<path d="M{x1:.1} {y1:.1}L{x2:.1} {y2:.1}" stroke="{GRID}"/>"#)
    };

    let mut shapes = vec![
        text((LEFT, 28.0), "start", title),
        text(((LEFT + RIGHT) / 2.0, HEIGHT - 10.0), "middle", "size"),
        text((LEFT - 8.0, TOP - 14.0), "end", "µs"),
    ];
    let step = ((sizes.1 - sizes.0) as usize).div_ceil(8);
    for power in (sizes.0 as u32..=sizes.1 as u32).step_by(step) {
        let unit = ["B", "KiB", "MiB", "GiB", "TiB"][power as usize / 10];
        let (at, label) = (x(power.into()), format!("{} {unit}", 1 << (power % 10)));
        shapes.extend([
            rule((at, TOP), (at, BOTTOM)),
            text((at, BOTTOM + 20.0), "middle", &label),
        ]);
    }
    for power in times.0 as i32..=times.1 as i32 {
        for factor in [1.0, 2.0, 5.0]
            .into_iter()
            .take(if power < times.1 as i32 { 3 } else { 1 })
        {
            let time = factor * 10f64.powi(power);
            let (at, label) = (
                y(time.log10()),
                format!("{time:.*}", (-power).max(0) as usize),
            );
            shapes.extend([
                rule((LEFT, at), (RIGHT, at)),
                text((LEFT - 8.0, at + 4.0), "end", &label),
            ]);
        }
    }
    let spacing = ((BOTTOM - TOP) / lines.len().max(1) as f64).min(22.0);
    for (nth, (name, points)) in lines.iter().enumerate() {
        let (colour, dashes) = (
            COLOURS[nth % COLOURS.len()],
            DASHES[nth / COLOURS.len() % DASHES.len()],
        );
        let place = |&(bytes, time): &(usize, f64)| {
            format!("{:.1} {:.1}", x((bytes as f64).log2()), y(time.log10()))
        };
        let (path, row) = (
            points.iter().map(place).join("L"),
            TOP + 8.0 + nth as f64 * spacing,
        );
        // The last stroke has no length, and so shows a line of one point.
        shapes.push(format!(
            r#"<path d="M{} {row:.1}h24M{path}h0" fill="none" stroke="{colour}" stroke-width="2.5" stroke-linecap="round" stroke-dasharray="{dashes}"/>"#,
            RIGHT + 18.0
        ));
        shapes.push(text((RIGHT + 50.0, row + 4.0), "start", name));
    }
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 {WIDTH} {HEIGHT}\" font-family=\"sans-serif\" \
         font-size=\"13\" fill=\"{INK}\">\n<rect width=\"{WIDTH}\" height=\"{HEIGHT}\" fill=\"white\"/>\n{}\n</svg>\n",
        shapes.join("\n")
    )
}

/// Whole numbers around all `powers`, at least 1 apart.
fn span(powers: impl Iterator<Item = f64>) -> (f64, f64) {
    let (least, most) = powers.minmax().into_option().unwrap_or_default();
    (least.floor(), most.ceil().max(least.floor() + 1.0))
}

fn text((x, y): (f64, f64), anchor: &str, words: &str) -> String {
    format!(r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}">{words}</text>"#)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_line_has_its_name_and_spans_the_scales() {
        let lines = [
            ("first".into(), vec![(8, 1.0), (1 << 20, 100.0)]),
            ("second".into(), vec![(1 << 10, 10.0)]),
        ];
        let picture = draw("2 ranks", &lines);
        roxmltree::Document::parse(&picture).unwrap();
        for part in [
            ">first<",
            ">second<",
            ">8 B<",
            ">100<",
            "M70.0 390.0L550.0 50.0h0",
        ] {
            assert!(picture.contains(part), "{part}: {picture}");
        }
        assert!(!draw("", &lines[1..]).contains("NaN"));
    }
}

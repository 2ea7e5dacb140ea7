//! Rust declarations for a set of headers, through bindgen.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use bindgen::{EnumVariation, Formatter, MacroTypeVariation};
use gpucomm_locate::{Component, Version};
use quote::ToTokens;
use syn::{ForeignItem, Item, Signature};

use super::Headers;

const NOT_NVSHMEM_HOST_API: &[&str] = &[
    // Declared for the host too, but defined only for kernels.
    ".*_(block|warp)|nvshmemx_(ask_smem|signal_op)",
    "nvshmem_(realloc|.*_alltoalls|half_atomic_.*)",
    // Facts about one build, and the parts of initializer macros.
    "NVSHMEM_BUILD_VARS|NVSHMEM_VENDOR_.*_STRING|NVSHMEM_VENDOR_VERSION_STAGE.*|.*_AVAILABLE",
    ".*_(INITIALIZER|RESERVED_BYTES|ARGS_INVALID)",
];

/// Rust declarations for a set of headers.
#[derive(Debug)]
pub struct Declarations {
    pub(super) types: Vec<Item>,
    pub(super) functions: Vec<Signature>,
}

impl Declarations {
    /// Runs bindgen. Fails if there is no libclang.
    pub fn generate(headers: &Headers) -> Result<Self> {
        // bindgen would panic.
        if !clang_sys::is_loaded() {
            clang_sys::load().map_err(|_| anyhow!("libclang was not found"))?;
        }
        let (allowed, blocked): (_, &[_]) = match headers.component {
            Component::Nccl => ("nccl.*|NCCL_.*", &["ncclRedOp_dummy_t"]),
            Component::Gdrcopy => ("gdr_.*|GDR_.*|GPU_PAGE_.*", &[]),
            _ => ("nvshmemx?_.*|NVSHMEMX?_.*|flags", NOT_NVSHMEM_HOST_API),
        };
        let bindings = blocked
            .iter()
            .fold(bindgen::builder(), bindgen::Builder::blocklist_item)
            .header(headers.wrapper().to_string_lossy())
            .clang_args(headers.flags()?)
            .allowlist_item(allowed)
            .default_enum_style(EnumVariation::NewType {
                is_bitfield: false,
                is_global: false,
            })
            .default_macro_constant_type(MacroTypeVariation::Signed)
            .generate_comments(false)
            .generate_cstr(true)
            .use_core()
            .rust_target("1.88".parse()?)
            .formatter(Formatter::None)
            .generate()
            .context("bindgen could not read the headers")?;

        let mut declarations = Self {
            types: Vec::new(),
            functions: Vec::new(),
        };
        for item in syn::parse_file(&bindings.to_string())?.items {
            let Item::ForeignMod(block) = item else {
                declarations.types.push(item);
                continue;
            };
            declarations
                .functions
                .extend(block.items.into_iter().filter_map(|item| match item {
                    ForeignItem::Fn(function) if function.sig.variadic.is_none() => {
                        Some(function.sig)
                    }
                    _ => None,
                }));
        }
        Ok(declarations)
    }

    /// Reads the checked-in `types.rs` and `functions.rs` in `dir`.
    pub fn read(dir: &Path) -> Result<Self> {
        let read = |name| {
            fs::read_to_string(dir.join(name))
                .with_context(|| format!("cannot read {name} in {}", dir.display()))
        };
        let table = read("functions.rs")?;
        let signatures = table
            .lines()
            .filter_map(|line| line.split_once("] ")?.1.strip_suffix(';'));
        Ok(Self {
            types: syn::parse_file(&read("types.rs")?)?.items,
            functions: signatures.map(syn::parse_str).collect::<Result<_, _>>()?,
        })
    }

    /// The source of the types and constants, unformatted.
    pub fn types(&self) -> String {
        self.types
            .iter()
            .map(|item| item.to_token_stream().to_string() + "\n")
            .collect()
    }

    /// The source of a function table. `since` gives the release that added a function, or `None`
    /// to leave it out.
    pub fn table(&self, since: impl Fn(&str) -> Option<Version>) -> String {
        let mut source = String::from("gpucomm_locate::function_table! {\n");
        for signature in &self.functions {
            if let Some(release) = since(&signature.ident.to_string()) {
                let numbers = release.to_string().replace('.', ", ");
                source += &format!("    [{numbers}] {};\n", one_line(signature));
            }
        }
        source + "}\n"
    }
}

/// Prints a signature as rustfmt would, which leaves the inside of a macro alone.
fn one_line(signature: &Signature) -> String {
    let spacing = [
        (":: core :: ffi :: ", ""),
        (" (", "("),
        (" ,", ","),
        (",)", ")"),
        (" :", ":"),
        ("* ", "*"),
    ];
    let tokens = signature.to_token_stream().to_string();
    spacing
        .iter()
        .fold(tokens, |text, (from, to)| text.replace(from, to))
}

//! What a set of declarations means to the machine, so that two sets can be compared.

use std::collections::BTreeMap;
use std::fmt::Write;

use quote::ToTokens;
use syn::{Expr, Fields, FnArg, ImplItem, Item, Lit, ReturnType, Stmt, Type, UseTree};

use super::Declarations;

/// The start of the message of each assertion in [`Abi::c_assertions`].
pub(super) const ASSERTION: &str = "Rust expects";

/// Fields that a later revision of a struct shortens, to make room for new ones.
const PADDING: &[&str] = &["content", "padding", "reserved"];

#[derive(Debug, Default)]
struct Layout {
    size: u64,
    align: u64,
    offsets: BTreeMap<String, u64>,
    fields: BTreeMap<String, Type>,
}

/// The layouts, constants and signatures of a set of declarations.
#[derive(Debug, Default)]
pub struct Abi {
    /// Type aliases, and the integers that enums wrap.
    aliases: BTreeMap<String, Type>,
    layouts: BTreeMap<String, Layout>,
    constants: BTreeMap<String, String>,
    functions: BTreeMap<String, String>,
}

impl Abi {
    /// Reads `declarations`. Layouts come from their compile-time assertions, which rustc checks.
    pub fn of(declarations: &Declarations) -> Self {
        let mut abi = Self::default();
        declarations.types.iter().for_each(|item| abi.add(item));
        for signature in &declarations.functions {
            let arguments = signature
                .inputs
                .iter()
                .filter_map(|argument| match argument {
                    FnArg::Typed(argument) => Some(abi.shape(&argument.ty)),
                    FnArg::Receiver(_) => None,
                });
            let mut shape = format!("({})", arguments.collect::<Vec<_>>().join(", "));
            if let ReturnType::Type(_, output) = &signature.output {
                shape = format!("{shape} -> {}", abi.shape(output));
            }
            abi.functions.insert(signature.ident.to_string(), shape);
        }
        abi
    }

    fn add(&mut self, item: &Item) {
        match item {
            Item::Type(alias) => {
                _ = self
                    .aliases
                    .insert(alias.ident.to_string(), (*alias.ty).clone())
            }
            // bindgen writes an enum's typedef as `use self::tag as name`.
            Item::Use(item) => {
                if let UseTree::Path(path) = &item.tree
                    && let UseTree::Rename(syn::UseRename { ident, rename, .. }) = &*path.tree
                {
                    self.aliases
                        .insert(rename.to_string(), syn::parse_quote!(#ident));
                }
            }
            Item::Struct(item) => match &item.fields {
                Fields::Unnamed(inner) => self.aliases.extend(
                    inner
                        .unnamed
                        .first()
                        .map(|field| (item.ident.to_string(), field.ty.clone())),
                ),
                fields => {
                    let named = fields.iter().filter_map(|field| {
                        Some((field.ident.as_ref()?.to_string(), field.ty.clone()))
                    });
                    self.layouts
                        .entry(item.ident.to_string())
                        .or_default()
                        .fields
                        .extend(named);
                }
            },
            Item::Const(item) => match &*item.expr {
                Expr::Block(assertions) => assertions
                    .block
                    .stmts
                    .iter()
                    .for_each(|s| _ = self.add_assertion(s)),
                value => self.add_constant(&item.ident, value),
            },
            Item::Impl(item) => {
                for member in &item.items {
                    if let ImplItem::Const(constant) = member
                        && let Expr::Call(newtype) = &constant.expr
                        && let Some(value) = newtype.args.first()
                    {
                        self.add_constant(&constant.ident, value);
                    }
                }
            }
            _ => {}
        }
    }

    fn add_constant(&mut self, name: &syn::Ident, value: &Expr) {
        let name = name.to_string();
        let counts =
            name.starts_with("ncclNum") || ["_MAX", "_MIN"].iter().any(|end| name.ends_with(end));
        let is_release = ["VERSION", "MAJOR", "MINOR", "PATCH"]
            .iter()
            .any(|part| name.contains(part));
        let value = value.to_token_stream().to_string().replace(' ', "");
        if !counts && !is_release && value.parse::<i128>().is_ok() {
            self.constants.insert(name, value);
        }
    }

    /// Reads a statement such as `["Size of dim3"][size_of::<dim3>() - 12usize];`.
    fn add_assertion(&mut self, statement: &Stmt) -> Option<()> {
        let Stmt::Expr(Expr::Index(assertion), _) = statement else {
            return None;
        };
        let (Expr::Array(label), Expr::Binary(difference)) = (&*assertion.expr, &*assertion.index)
        else {
            return None;
        };
        let (Expr::Lit(label), Expr::Lit(value)) = (label.elems.first()?, &*difference.right)
        else {
            return None;
        };
        let (Lit::Str(label), Lit::Int(value)) = (&label.lit, &value.lit) else {
            return None;
        };
        let (label, value) = (label.value(), value.base10_parse().ok()?);
        let (what, subject) = label.rsplit_once(' ')?;
        let (name, field) = subject.split_once("::").unwrap_or((subject, ""));
        let layout = self.layouts.entry(name.to_owned()).or_default();
        match what {
            "Size of" => layout.size = value,
            "Alignment of" => layout.align = value,
            "Offset of field:" => _ = layout.offsets.insert(field.to_owned(), value),
            _ => {}
        }
        Some(())
    }

    /// What a calling convention or a struct's layout sees of a type, on a 64-bit machine.
    fn shape(&self, ty: &Type) -> String {
        let name = match ty {
            Type::Ptr(_) => return "pointer".to_owned(),
            Type::Array(array) => {
                let len = array.len.to_token_stream().to_string();
                return format!(
                    "[{}; {}]",
                    self.shape(&array.elem),
                    len.trim_end_matches("usize")
                );
            }
            other => name_of(other),
        };
        match name.as_str() {
            "Option" => "pointer".to_owned(),
            "c_char" | "c_schar" | "c_uchar" | "i8" | "u8" | "bool" => "int8".to_owned(),
            "c_short" | "c_ushort" | "i16" | "u16" => "int16".to_owned(),
            "c_int" | "c_uint" | "i32" | "u32" => "int32".to_owned(),
            "c_long" | "c_ulong" | "c_longlong" | "c_ulonglong" | "i64" | "u64" | "isize"
            | "usize" => "int64".to_owned(),
            _ => match (self.aliases.get(&name), self.layouts.get(&name)) {
                (Some(target), _) => self.shape(target),
                (_, Some(layout)) => format!("struct of {} bytes", layout.size),
                _ => name,
            },
        }
    }

    fn layout(&self, name: &str) -> Option<&Layout> {
        match self.aliases.get(name) {
            Some(target) => self.layout(&name_of(target)),
            None => self.layouts.get(name).filter(|layout| layout.size > 0),
        }
    }

    /// Each struct under the names that C knows without `struct`: its typedefs, or else its own.
    fn typedefs(&self) -> impl Iterator<Item = (&str, &Layout)> {
        let is_aliased = |name: &str| self.aliases.values().any(|target| name_of(target) == name);
        let unaliased = self
            .layouts
            .keys()
            .filter(move |name| !is_aliased(name) && !name.contains("_bindgen_"));
        self.aliases
            .keys()
            .chain(unaliased)
            .filter_map(|name| Some((name.as_str(), self.layout(name)?)))
    }

    /// Whether there is a function of this name.
    pub fn has_function(&self, name: &str) -> bool {
        self.functions.contains_key(name)
    }

    /// Each way in which a library with the interface `installed` would be misused through `self`.
    pub fn conflicts(&self, installed: &Self) -> Vec<String> {
        let mut found = Vec::new();
        let mut compare = |what: &str, ours: &dyn ToString, theirs: &dyn ToString| {
            let (ours, theirs) = (ours.to_string(), theirs.to_string());
            if ours != theirs {
                found.push(format!(
                    "{what} is {theirs} in the headers, and {ours} in the declarations"
                ));
            }
        };
        for (ours, theirs) in [
            (&self.functions, &installed.functions),
            (&self.constants, &installed.constants),
        ] {
            for (name, theirs) in theirs {
                ours.get(name).inspect(|ours| compare(name, ours, theirs));
            }
        }
        for (name, theirs) in installed.typedefs() {
            let Some(ours) = self.layout(name) else {
                continue;
            };
            // A struct that begins with its own size may grow.
            if theirs.offsets.get("size") != Some(&0) {
                compare(&format!("the size of {name}"), &ours.size, &theirs.size);
            }
            let place = |abi: &Self, layout: &Layout, field: &str| {
                Some(format!(
                    "{} at offset {}",
                    abi.shape(layout.fields.get(field)?),
                    layout.offsets.get(field)?
                ))
            };
            let shared = |field: &&String| {
                !PADDING.contains(&field.as_str()) && theirs.offsets[*field] < ours.size
            };
            for field in theirs.offsets.keys().filter(shared) {
                let [ours, theirs] = [place(self, ours, field), place(installed, theirs, field)]
                    .map(|place| place.unwrap_or("absent".to_owned()));
                compare(&format!("{name}.{field}"), &ours, &theirs);
            }
        }
        found
    }

    /// C source that compiles only if the C compiler lays out every struct as Rust does.
    pub(super) fn c_assertions(&self) -> String {
        let mut source =
            String::from("#include <assert.h>\n#include <stdalign.h>\n#include <stddef.h>\n");
        for (name, layout) in self.typedefs() {
            let whole = [
                (format!("sizeof({name})"), layout.size),
                (format!("alignof({name})"), layout.align),
            ];
            let fields = layout
                .offsets
                .iter()
                .map(|(field, &offset)| (format!("offsetof({name}, {field})"), offset));
            for (expression, value) in whole.into_iter().chain(fields) {
                let _ = writeln!(
                    source,
                    "static_assert({expression} == {value}, \"{ASSERTION} {expression} to be {value}\");"
                );
            }
        }
        source
    }
}

/// The last part of a type's path, or nothing for a type without one.
fn name_of(ty: &Type) -> String {
    match ty {
        Type::Path(ty) => ty
            .path
            .segments
            .last()
            .map(|last| last.ident.to_string())
            .unwrap_or_default(),
        _ => String::new(),
    }
}

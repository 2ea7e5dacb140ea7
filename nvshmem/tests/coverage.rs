//! Holds the coverage table in `docs/nvshmem.md` against the real libraries and this crate's source.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

const TYPES: &str = "bfloat16 half float double char schar short int long longlong uchar ushort uint \
                     ulong ulonglong int8 int16 int32 int64 uint8 uint16 uint32 uint64 size ptrdiff";
const OPERATORS: [&str; 7] = ["and", "or", "xor", "min", "max", "sum", "prod"];

/// A function's name, with `T` for its type, `N` for its width and `OP` for its operator.
fn family(function: &str) -> String {
    if function.contains("_atomic_") {
        return format!("{}_T_atomic_OP", function.split('_').next().unwrap());
    }
    let word = |word: &str| match word.trim_end_matches(|c: char| c.is_ascii_digit()) {
        _ if TYPES.split_whitespace().any(|name| name == word) => "T".to_owned(),
        _ if OPERATORS.contains(&word) => "OP".to_owned(),
        stem @ ("put" | "get" | "iput" | "iget") if stem != word => format!("{stem}N"),
        _ => word.to_owned(),
    };
    function.split('_').map(word).collect::<Vec<_>>().join("_")
}

/// The status of each family in the table.
fn table() -> BTreeMap<String, String> {
    let page = Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs/nvshmem.md");
    let page = fs::read_to_string(page).unwrap();
    let (_, section) = page.split_once("## Coverage").unwrap();
    let mut table = BTreeMap::new();
    for row in section.lines().filter(|line| line.starts_with("| `")) {
        let [families, status, detail] = row
            .trim_matches('|')
            .split('|')
            .map(str::trim)
            .collect::<Vec<_>>()[..]
        else {
            panic!("{row} does not have three cells");
        };
        assert!(
            ["called", "replaced", "left out"].contains(&status),
            "{row}"
        );
        assert!(
            !detail.is_empty(),
            "{row} gives neither the Rust name nor a reason"
        );
        for family in families.split('`').skip(1).step_by(2) {
            assert!(
                table.insert(family.to_owned(), status.to_owned()).is_none(),
                "{family} is listed twice"
            );
        }
    }
    table
}

#[test]
#[ignore = "needs the NVSHMEM wheels"]
fn the_table_lists_exactly_what_the_libraries_export() {
    let wheels =
        PathBuf::from(std::env::var_os("GPUCOMM_TEST_WHEELS").expect("GPUCOMM_TEST_WHEELS"));
    let mut exported = BTreeSet::new();
    for wheel in gpucomm_locate::Component::Nvshmem.releases().wheels {
        let library = wheels.join(format!("{wheel}/nvidia/nvshmem/lib/libnvshmem_host.so.3"));
        let listing = Command::new("nm")
            .args(["--dynamic", "--defined-only"])
            .arg(&library)
            .output()
            .unwrap();
        assert!(
            listing.status.success(),
            "nm cannot read {}",
            library.display()
        );
        let listing = String::from_utf8(listing.stdout).unwrap();
        let functions = listing
            .lines()
            .filter_map(|line| line.split_once(" T ")?.1.split('@').next());
        exported.extend(functions.map(family));
    }
    let listed: BTreeSet<String> = table().into_keys().collect();
    let (unlisted, stale): (Vec<_>, Vec<_>) = (
        exported.difference(&listed).collect(),
        listed.difference(&exported).collect(),
    );
    assert!(
        unlisted.is_empty(),
        "neither wrapped nor given a reason: {unlisted:?}"
    );
    assert!(stale.is_empty(), "listed, but not exported: {stale:?}");
}

#[test]
fn the_table_says_called_of_exactly_what_the_source_calls() {
    // These are reached through `Library::{init, init_status, finalize, version}`, or by a name made at run time.
    let indirect = [
        "nvshmemx_hostlib_init_attr",
        "nvshmemx_init_status",
        "nvshmemx_hostlib_finalize",
        "nvshmemx_vendor_get_version_info",
        "nvshmemx_T_OP_reduce_on_stream",
        "nvshmemx_T_OP_reducescatter_on_stream",
    ];
    let mut called = BTreeSet::from(indirect.map(str::to_owned));
    let functions: BTreeSet<&str> = nvshmem_sys::Library::FUNCTIONS
        .iter()
        .map(|&(name, _)| name)
        .collect();
    for file in glob::glob(concat!(env!("CARGO_MANIFEST_DIR"), "/src/**/*.rs")).unwrap() {
        let source = fs::read_to_string(file.unwrap()).unwrap();
        let code = source
            .lines()
            .filter(|line| !line.trim_start().starts_with("//"));
        let outside_strings = code.flat_map(|line| line.split('"').step_by(2));
        let words =
            outside_strings.flat_map(|code| code.split(|c: char| !c.is_alphanumeric() && c != '_'));
        called.extend(words.filter(|word| functions.contains(word)).map(family));
    }
    let claimed = table()
        .into_iter()
        .filter(|(_, status)| status == "called")
        .map(|(family, _)| family);
    assert_eq!(claimed.collect::<BTreeSet<_>>(), called);
}

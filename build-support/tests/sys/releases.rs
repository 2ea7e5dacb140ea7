//! The manifests and the manual, against `locate/src/matrix/releases.rs`.

use std::fs;

use gpucomm_build::Component;

use crate::{in_workspace, release_of};

fn read(file: &str) -> String {
    fs::read_to_string(in_workspace(file)).unwrap()
}

#[test]
fn each_supported_release_has_its_feature() {
    for component in Component::ALL {
        let id = component.id();
        let (mut raw, mut safe, mut previous) = (String::new(), String::new(), String::new());
        for &(major, first, last) in component.releases().series {
            for feature in (first..=last).map(|minor| format!("v{major}_{minor}")) {
                raw += &format!("{feature} = [{previous}]\n");
                safe += &format!("{feature} = [\"{id}-sys/{feature}\"]\n");
                previous = format!("{feature:?}");
            }
        }
        for (folder, features) in [(format!("{id}-sys"), raw), (id.to_owned(), safe)] {
            let manifest = read(&format!("{folder}/Cargo.toml"));
            assert!(
                manifest.contains(&format!("the load.\n{features}\n")),
                "the features in {folder}/Cargo.toml must end with:\n{features}"
            );
        }
    }
}

#[test]
fn the_manual_names_the_supported_and_the_tested_releases() {
    let mut phrases = Vec::new();
    for component in Component::ALL {
        let releases = component.releases();
        let range = format!("{:#} to {:#}", releases.oldest(), releases.newest());
        phrases.push(("README.md", format!("{component} {range}")));
        phrases.push(("docs/installing.md", format!("| {component} | {range}")));
        for (major, first, last) in releases.series {
            let features = format!("`v{major}_{first}` to `v{major}_{last}`");
            phrases.push(("docs/installing.md", features));
        }
        for wheel in releases.wheels {
            phrases.push(("docs/installing.md", format!(" {}", release_of(wheel))));
            phrases.push(("docs/status.md", format!(" {}", release_of(wheel))));
        }
    }
    phrases.retain(|(file, phrase)| !read(file).replace('\n', " ").contains(phrase));
    assert!(phrases.is_empty(), "these files must say: {phrases:#?}");
}

//! The manual's links, and the names that it uses.

use std::path::{Path, PathBuf};

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

fn pages_in(folder: &str) -> Vec<PathBuf> {
    let files = root().join(folder).read_dir().unwrap().map(|entry| entry.unwrap().path());
    let pages = Vec::from_iter(files.filter(|file| file.extension().is_some_and(|it| it == "md")));
    assert!(!pages.is_empty());
    pages
}

/// Without its blocks of code.
fn prose(page: &Path) -> String {
    std::fs::read_to_string(page).unwrap().split("```").step_by(2).collect()
}

fn anchor(heading: &str) -> String {
    let kept = heading
        .trim_start_matches('#')
        .trim()
        .chars()
        .filter(|&it| it.is_alphanumeric() || " -_".contains(it));
    kept.collect::<String>().to_lowercase().replace(' ', "-")
}

#[test]
fn every_link_leads_to_a_page_and_a_heading() {
    let mut broken = Vec::new();
    for page in ["", "docs", "docs/internals"].map(pages_in).concat() {
        for rest in prose(&page).split("](").skip(1).filter(|rest| !rest.starts_with("http")) {
            let link = rest.split(')').next().unwrap();
            let (file, wanted) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_heading =
                || prose(&target).lines().any(|line| line.starts_with('#') && anchor(line) == wanted);
            if !target.exists() || !(wanted.is_empty() || has_heading()) {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn a_users_page_gives_a_limits_value_and_not_its_private_name() {
    for page in pages_in("docs") {
        let text = prose(&page);
        assert!(!text.contains("`MIN_") && !text.contains("`MAX_"), "{}", page.display());
    }
}

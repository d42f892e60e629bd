//! A module imports only from the rows above its own, and no file imports itself by way of others.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use petgraph::graphmap::DiGraphMap;
use syn::visit::Visit;

const ROWS: &[&[&str]] = &[
    &["types"],
    &["ir"],
    &["target"],
    &["transform", "interpret", "hlo"],
    &["passes"],
    &["backend"],
    &["runtime"],
    &["distributed"],
    &["trace"],
    &["tensor"],
    &["module"],
    &["autodiff", "data", "tensorboard"],
    &["func"],
    &["distributions", "fft", "linalg", "nn"],
    &["optim"],
    &["checkpoint", "parallel"],
    &["export", "kernel", "models"],
    &["internals", "lib"],
];

fn row(module: &str) -> Option<usize> {
    ROWS.iter().position(|row| row.contains(&module))
}

fn files(path: &Path) -> Vec<PathBuf> {
    match path.read_dir() {
        // The derive macro is a crate of its own.
        Ok(_) if path.join("Cargo.toml").exists() => Vec::new(),
        Ok(entries) => entries.flat_map(|entry| files(&entry.unwrap().path())).collect(),
        Err(_) if path.extension().is_some_and(|it| it == "rs") => vec![path.into()],
        Err(_) => Vec::new(),
    }
}

/// Each source file's top-level module, with its code less the comments.
fn sources() -> Vec<(String, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let source = |file: PathBuf| {
        let module = file
            .strip_prefix(&root)
            .unwrap()
            .iter()
            .next()
            .unwrap()
            .to_str()
            .unwrap()
            .trim_end_matches(".rs");
        let text = std::fs::read_to_string(&file).unwrap();
        (
            module.into(),
            text.lines().filter(|line| !line.trim_start().starts_with("//")).collect::<Vec<_>>().join("\n"),
        )
    };
    files(&root).into_iter().map(source).collect()
}

#[test]
fn modules_import_only_from_rows_above() {
    for (module, code) in sources() {
        let own = row(&module).unwrap_or_else(|| panic!("{module} has no row"));
        // `$crate` paths are those of the exported macro, which expands in the user's code.
        for path in code.replace("$crate::", "").split("crate::").skip(1).filter(|_| own + 1 < ROWS.len()) {
            let imported = path.split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap();
            assert!(
                imported == module || row(imported).is_some_and(|row| row < own),
                "{module} imports crate::{imported}"
            );
        }
    }
}

#[test]
fn egg_and_ffi_each_stay_in_one_module() {
    for (module, code) in sources() {
        assert!(module == "passes" || !code.contains("egg::"), "{module} uses egg");
        assert!(module == "backend" || !code.contains("extern \"C\""), "{module} uses FFI");
    }
}

type Name = Vec<String>;

/// What one file refers to, outside its tests. Names are as it writes them.
#[derive(Default)]
struct References {
    /// What each `use` makes a name stand for.
    bindings: BTreeMap<String, Name>,
    /// Those in its code and its private `use`s. To export a name again is not to depend on it.
    used: Vec<Name>,
}

impl References {
    fn bind(&mut self, mut prefix: Name, tree: &syn::UseTree, is_private: bool) {
        let (last, alias) = match tree {
            syn::UseTree::Path(path) => {
                prefix.push(path.ident.to_string());
                return self.bind(prefix, &path.tree, is_private);
            }
            syn::UseTree::Group(group) => {
                return group.items.iter().for_each(|tree| self.bind(prefix.clone(), tree, is_private));
            }
            syn::UseTree::Glob(_) => return self.used.push(prefix),
            syn::UseTree::Name(name) => (&name.ident, None),
            syn::UseTree::Rename(rename) => (&rename.ident, Some(rename.rename.to_string())),
        };
        prefix.extend((last != "self").then(|| last.to_string()));
        self.used.extend(is_private.then(|| prefix.clone()));
        self.bindings.insert(alias.unwrap_or_else(|| prefix[prefix.len() - 1].clone()), prefix);
    }
}

impl Visit<'_> for References {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.bind(Name::new(), &item.tree, matches!(item.vis, syn::Visibility::Inherited));
    }

    /// These are tests, re-exports and seals, and `super` means something else in them.
    fn visit_item_mod(&mut self, _: &syn::ItemMod) {}

    fn visit_visibility(&mut self, _: &syn::Visibility) {}

    fn visit_path(&mut self, path: &syn::Path) {
        // A lone word in lower case is a variable or a function, even if a module has that name.
        if path.get_ident().is_none_or(|word| word.to_string().starts_with(char::is_uppercase)) {
            self.used.push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        }
        syn::visit::visit_path(self, path);
    }
}

/// The module that defines `name`, as seen from `module`.
fn definer(all: &BTreeMap<Name, References>, module: &[String], name: &[String]) -> Name {
    let Some((first, rest)) = name.split_first() else { return module.into() };
    let child = [module, std::slice::from_ref(first)].concat();
    match (first.as_str(), all[module].bindings.get(first)) {
        ("crate", _) => definer(all, &[], rest),
        ("super", _) => definer(all, &module[..module.len() - 1], rest),
        ("self", _) => definer(all, module, rest),
        _ if all.contains_key(&child) => definer(all, &child, rest),
        (_, Some(binding)) if binding[0] != *first => definer(all, module, &[binding, rest].concat()),
        _ => module.into(),
    }
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let read = |file: PathBuf| {
        let parts = file.strip_prefix(&root).unwrap().with_extension("");
        let parts = parts.iter().map(|part| part.to_str().unwrap().to_owned());
        let mut references = References::default();
        references.visit_file(&syn::parse_file(&std::fs::read_to_string(&file).unwrap()).unwrap());
        (parts.filter(|part| part != "mod" && part != "lib").collect(), references)
    };
    let all: BTreeMap<Name, References> = files(&root).into_iter().map(read).collect();
    let imports_of = |(module, references): (&Name, &References)| {
        let import = |name: &Name| (module.join("::"), definer(&all, module, name).join("::"));
        references.used.iter().map(import).collect::<Vec<_>>()
    };
    let imports: BTreeSet<(String, String)> = all.iter().flat_map(imports_of).collect();
    assert!(
        imports.contains(&("trace::snapshot".into(), "ir::graph".into())),
        "names are followed to their files"
    );
    let graph: DiGraphMap<&str, ()> = imports.iter().map(|(from, to)| (&**from, &**to)).collect();
    let circles: Vec<_> =
        petgraph::algo::tarjan_scc(&graph).into_iter().filter(|files| files.len() > 1).collect();
    assert!(circles.is_empty(), "{circles:#?}");
}

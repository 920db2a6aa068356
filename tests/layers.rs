//! The modules of each crate depend on each other in one direction.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use syn::visit::{self, Visit};
use syn::{Item, ItemMod, ItemUse, UseTree};

/// Each of these uses only those before it.
const LAYERS: [&str; 16] = [
    "base",
    "codec",
    "task",
    "protocol",
    "connection",
    "executor",
    "runtime",
    "client",
    "worker",
    "supervisor",
    "hosts",
    "pipeline",
    "observe",
    "cluster",
    "entry",
    "fuzzing",
];

type ModulePath = Vec<String>;

/// The paths that one file names, outside its tests and macros.
#[derive(Default)]
struct Names {
    used: Vec<ModulePath>,
    /// What it passes on with `pub use`, by the name that it gives.
    exported: BTreeMap<String, ModulePath>,
    /// How many modules deep the visit is within the file.
    depth: usize,
}

fn leaves(tree: &UseTree, mut path: ModulePath) -> Vec<(String, ModulePath)> {
    let (name, last) = match tree {
        UseTree::Path(it) => {
            path.push(it.ident.to_string());
            return leaves(&it.tree, path);
        }
        UseTree::Group(it) => {
            return it.items.iter().flat_map(|it| leaves(it, path.clone())).collect();
        }
        UseTree::Glob(_) => return vec![(String::new(), path)],
        UseTree::Name(it) => (&it.ident, &it.ident),
        UseTree::Rename(it) => (&it.rename, &it.ident),
    };
    path.push(last.to_string());
    vec![(name.to_string(), path)]
}

impl Names {
    fn add(&mut self, path: ModulePath) {
        let own = path.iter().take(self.depth).take_while(|it| *it == "super").count();
        self.used.push(path[own..].to_vec());
    }
}

impl Visit<'_> for Names {
    fn visit_item_mod(&mut self, module: &ItemMod) {
        if module.ident != "tests" {
            self.depth += 1;
            visit::visit_item_mod(self, module);
            self.depth -= 1;
        }
    }

    fn visit_item(&mut self, item: &Item) {
        let Item::Use(ItemUse { vis, tree, .. }) = item else {
            return visit::visit_item(self, item);
        };
        for (name, path) in leaves(tree, Vec::new()) {
            match vis {
                syn::Visibility::Inherited => self.add(path),
                _ => drop(self.exported.insert(name, path)),
            }
        }
    }

    /// Exported macros are named through the crate's root, wherever they are defined.
    fn visit_attribute(&mut self, _: &syn::Attribute) {}

    fn visit_macro(&mut self, _: &syn::Macro) {}

    fn visit_visibility(&mut self, _: &syn::Visibility) {}

    fn visit_path(&mut self, path: &syn::Path) {
        if path.segments.len() > 1 {
            self.add(path.segments.iter().map(|it| it.ident.to_string()).collect());
        }
        visit::visit_path(self, path);
    }
}

struct Crate(BTreeMap<ModulePath, Names>);

impl Crate {
    fn read(folder: &str) -> Self {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(folder);
        let (mut modules, mut unread) = (BTreeMap::new(), Vec::<PathBuf>::from([root.clone()]));
        while let Some(path) = unread.pop() {
            let relative = path.strip_prefix(&root).unwrap().with_extension("");
            let mut module: ModulePath =
                relative.iter().map(|it| it.to_str().unwrap().into()).collect();
            if module.last().is_some_and(|it| it == "tests") {
                continue;
            } else if path.is_dir() {
                unread.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
            } else if path.extension().is_some_and(|it| it == "rs") {
                module.pop_if(|last| ["mod", "lib", "main"].contains(&last.as_str()));
                let mut names = Names::default();
                names
                    .visit_file(&syn::parse_file(&std::fs::read_to_string(path).unwrap()).unwrap());
                modules.insert(module, names);
            }
        }
        Self(modules)
    }

    /// The file that defines what `path` names in `module`. `None` if that is in another crate.
    fn resolve(&self, module: &[String], path: &[String]) -> Option<ModulePath> {
        let mut at = module.to_vec();
        for (step, segment) in path.iter().enumerate() {
            let child = [&at[..], std::slice::from_ref(segment)].concat();
            match (segment.as_str(), self.0[&at].exported.get(segment)) {
                ("crate", _) => at.clear(),
                ("super", _) => drop(at.pop()),
                ("self", _) => {}
                _ if self.0.contains_key(&child) => at = child,
                (_, Some(source)) if source[0] != *segment => return self.resolve(&at, source),
                _ => return (step > 0).then_some(at),
            }
        }
        Some(at)
    }

    fn uses(&self, module: &ModulePath) -> BTreeSet<ModulePath> {
        let targets = self.0[module].used.iter().filter_map(|path| self.resolve(module, path));
        targets.filter(|target| target != module).collect()
    }

    /// Each use of one file by another from which uses lead back.
    fn circles(&self) -> Vec<String> {
        let graph: BTreeMap<_, _> = self.0.keys().map(|it| (it, self.uses(it))).collect();
        let leads_to = |from, goal| {
            let (mut seen, mut unread) = (BTreeSet::new(), vec![from]);
            while let Some(module) = unread.pop() {
                unread.extend(graph[module].iter().filter(|&it| seen.insert(it)));
            }
            seen.contains(goal)
        };
        let uses = graph.iter().flat_map(|(&module, uses)| uses.iter().map(move |it| (module, it)));
        let circular = uses.filter(|&(module, used)| leads_to(used, module));
        circular
            .map(|(module, used)| format!("`{}` uses `{}`", module.join("::"), used.join("::")))
            .collect()
    }
}

#[test]
fn no_files_use_each_other_in_a_circle() {
    let folders = ["src", "shm/src", "bridge/src", "macros/src", "cli/src"];
    let circles = folders.into_iter().flat_map(|folder| {
        Crate::read(folder).circles().into_iter().map(move |it| format!("{folder}: {it}\n"))
    });
    let report = circles.collect::<String>();
    assert!(report.is_empty(), "{report}");
}

#[test]
fn each_folder_of_the_library_uses_only_those_before_it() {
    let library = Crate::read("src");
    let layer =
        |module: &ModulePath| LAYERS.iter().position(|it| *it == module[0]).expect("it is listed");
    let mut checked = 0;
    for module in library.0.keys().filter(|it| !it.is_empty()) {
        for used in library.uses(module) {
            assert!(!used.is_empty() && layer(&used) <= layer(module), "{module:?} uses {used:?}");
            checked += 1;
        }
    }
    assert!(checked > 500, "only {checked} uses were found");
}

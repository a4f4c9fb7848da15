//! What each fuzzer checks of an input.

mod jobs;
pub mod rows;
pub mod split;
pub mod state;
pub mod template;

/// It is one test, since each fuzzer changes the process's current folder.
#[test]
fn each_fuzzer_starts_and_passes_its_seeds() {
    fn seeds(fuzzer: &str) -> Vec<String> {
        let folder = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("seeds").join(fuzzer);
        let files = std::fs::read_dir(folder).unwrap();
        let seeds = Vec::from_iter(files.map(|file| std::fs::read_to_string(file.unwrap().path()).unwrap()));
        assert!(!seeds.is_empty());
        seeds
    }

    seeds("rows").iter().for_each(|seed| rows::check(seed.as_bytes()));
    seeds("split").iter().for_each(|seed| split::check(seed));
    seeds("state").iter().for_each(|seed| state::check(seed.as_bytes()));
    seeds("template").iter().for_each(|seed| template::check(seed));
}

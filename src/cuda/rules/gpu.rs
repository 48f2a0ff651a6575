//! GPUs by the names that people type and that tools print.

use std::sync::LazyLock;

use super::catalogue;
use crate::format::fatbin::Version;

/// Words that people run together with a model's number: `rtx2080ti`.
const PREFIXES: &[&str] = &["NVIDIA", "GEFORCE", "TESLA", "QUADRO", "RTX", "GTX", "TITAN", "PRO"];
const SUFFIXES: &[&str] = &["TI", "SUPER", "ADA"];
/// A name that starts with one of these was probably pasted from `nvidia-smi`.
const MAKERS: &[&str] = &["NVIDIA", "GEFORCE", "TESLA"];
/// Earlier generations will get no new capability.
const FIRST_OPEN_MAJOR: u32 = 10;
/// GPUs that share a board with an Arm processor, besides Jetson's.
const WITH_ARM: &[&str] = &["GH200", "GB200", "GB300", "GB10", "SPARK"];
const SUGGESTIONS: usize = 4;
const NAME_LIMIT: usize = 128;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gpu {
    /// As it was given.
    pub name: String,
    pub capability: Option<Version>,
    pub brand: Option<Brand>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Brand {
    DataCentre,
    Professional,
    Jetson,
    GeForce,
    Titan,
}

/// Why a name gives no GPU, and the names that may have been meant.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Unclear {
    Ambiguous(Vec<String>),
    Unknown(Vec<String>),
}

struct Model {
    name: String,
    capability: Version,
    brand: Brand,
    required: Vec<String>,
    optional: Vec<String>,
}

static MODELS: LazyLock<Vec<Model>> = LazyLock::new(|| {
    let mut models = Vec::new();
    for [capability, brand, series, names] in catalogue::rows(include_str!("data/gpus.tsv")) {
        let brand = match brand {
            "data-centre" => Brand::DataCentre,
            "professional" => Brand::Professional,
            "jetson" => Brand::Jetson,
            "geforce" => Brand::GeForce,
            "titan" => Brand::Titan,
            _ => panic!("a GPU has a known brand"),
        };
        for name in names.split(", ") {
            let all = series.split(' ').chain(name.split(' ')).filter(|word| *word != "-");
            let (optional, required): (Vec<_>, _) =
                all.clone().map(str::to_ascii_uppercase).partition(|it| it.starts_with('['));
            let bare = |word: &str| word.trim_matches(['[', ']']).to_owned();
            let optional = optional.iter().map(|word| bare(word)).collect();
            let name = all.map(bare).collect::<Vec<_>>().join(" ");
            models.push(Model { name, capability: catalogue::version(capability), brand, required, optional });
        }
    }
    models
});

impl Brand {
    /// The codes that NVML reports for such GPUs.
    pub fn codes(self) -> &'static [u32] {
        match self {
            Brand::DataCentre | Brand::Jetson => &[2, 14],
            Brand::Professional => &[1, 12, 13],
            Brand::GeForce => &[5],
            Brand::Titan => &[6],
        }
    }
}

impl Gpu {
    /// Takes a model's name, however decorated, or a compute capability.
    pub fn named(name: &str) -> Result<Gpu, Unclear> {
        let name = name.trim();
        if let Some(capability) = capability_in(name) {
            return Ok(Gpu::with_capability(name, capability));
        }
        if Gpu::unknown(name).is_amd() {
            return Ok(Gpu::unknown(name));
        }
        let words = words(name);
        let is_given = |word: &String| words.contains(word);
        let full = MODELS.iter().filter(|model| model.required.iter().all(is_given));
        let most = full.clone().map(|model| model.required.len()).max();
        let mut matches: Vec<&Model> = full.filter(|model| Some(model.required.len()) == most).collect();
        if matches.is_empty() {
            let telling: Vec<&String> = words.iter().filter(|word| !MAKERS.contains(&word.as_str())).collect();
            let has_all =
                |model: &&Model| telling.iter().all(|it| model.required.contains(it) || model.optional.contains(it));
            matches.extend(MODELS.iter().filter(has_all).filter(|_| !telling.is_empty()));
        }
        match matches.first() {
            None => Err(Unclear::Unknown(similar(&words))),
            Some(first) if matches.iter().all(|model| model.capability == first.capability) => {
                Ok(Gpu { name: name.to_owned(), capability: Some(first.capability), brand: Some(first.brand) })
            }
            Some(_) => {
                matches.dedup_by_key(|model| model.capability);
                Err(Unclear::Ambiguous(matches.iter().map(|model| model.describe()).collect()))
            }
        }
    }

    /// The brand comes from the name, or else from the capability if only one brand has it.
    pub fn with_capability(name: &str, capability: Version) -> Gpu {
        let mut brands = MODELS.iter().filter(|model| model.capability == capability).map(|model| model.brand);
        let only_brand = brands.next().filter(|first| brands.all(|brand| brand == *first));
        let unknown = Gpu::unknown(name);
        Gpu { capability: Some(capability), brand: unknown.brand.or(only_brand), ..unknown }
    }

    /// A GPU that our tables lack.
    pub fn unknown(name: &str) -> Gpu {
        let words = words(name);
        let brands = [("GEFORCE", Brand::GeForce), ("TITAN", Brand::Titan), ("QUADRO", Brand::Professional)];
        let brand = brands.iter().find(|(word, _)| words.iter().any(|it| it == word)).map(|&(_, brand)| brand);
        Gpu { name: name.trim().to_owned(), capability: None, brand }
    }

    pub fn is_amd(&self) -> bool {
        let known = || include_str!("data/amd.txt").lines().skip(1).flat_map(str::split_whitespace);
        let is_amds = |word: &String| word.starts_with("GFX") || word.starts_with("RX") || known().any(|it| it == word);
        self.capability.is_none() && words(&self.name).iter().any(is_amds)
    }

    /// The processor that every node with this GPU has.
    pub fn processor(&self) -> Option<&'static str> {
        let is_with_arm = words(&self.name).iter().any(|word| WITH_ARM.contains(&word.as_str()));
        (is_with_arm || self.brand == Some(Brand::Jetson)).then_some("arm64")
    }

    /// Whether a name that is not in our tables is more likely a new GPU's than a slip.
    pub fn looks_pasted(name: &str) -> bool {
        matches!(&words(name)[..], [maker, _, ..] if MAKERS.contains(&maker.as_str()))
    }
}

impl Model {
    fn describe(&self) -> String {
        format!("{} ({})", self.name, self.capability)
    }
}

/// `8.6`, `86`, `sm_86`, `compute_90a`. One that we do not know must at least be of a current generation.
fn capability_in(text: &str) -> Option<Version> {
    let text = text.to_ascii_lowercase();
    let marked = ["sm", "compute", "cc"].iter().find_map(|prefix| text.strip_prefix(prefix));
    let number = marked.map_or(&*text, |rest| rest.trim_start_matches(['_', '-', ' ']));
    let number = number.strip_suffix(['a', 'f']).unwrap_or(number);
    let capability = match number.split_once('.') {
        Some((_, minor)) if minor.len() == 1 => Version::leading(number)?,
        Some(_) => return None,
        None => Version::from_tenths(number.parse::<u8>().ok()?.into()),
    };
    let may_be_new = capability.major >= FIRST_OPEN_MAJOR;
    (catalogue::generation(capability).is_some() || may_be_new && (marked.is_some() || number.contains('.')))
        .then_some(capability)
}

fn words(name: &str) -> Vec<String> {
    let name: String = name.chars().take(NAME_LIMIT).collect::<String>().to_ascii_uppercase();
    let mut words = Vec::new();
    for mut word in name.split(|character: char| !character.is_ascii_alphanumeric()) {
        while let Some(prefix) = PREFIXES.iter().find(|prefix| word.starts_with(**prefix)) {
            words.push(prefix.to_string());
            word = &word[prefix.len()..];
        }
        let follows_digit = |stem: &&str| stem.ends_with(|character: char| character.is_ascii_digit());
        let stem = SUFFIXES.iter().find_map(|suffix| word.strip_suffix(suffix).filter(follows_digit)).unwrap_or(word);
        words.extend([stem, &word[stem.len()..]].into_iter().filter(|word| !word.is_empty()).map(str::to_owned));
    }
    words
}

/// The models whose last required word is closest to one of `words`. Of equals, the newest come first.
fn similar(words: &[String]) -> Vec<String> {
    let telling = || words.iter().filter(|word| !PREFIXES.contains(&word.as_str()));
    let distance = |model: &Model| {
        let keys = model.required.iter().filter(|word| !PREFIXES.contains(&word.as_str()));
        keys.flat_map(|key| telling().map(move |word| strsim::osa_distance(key, word))).min().unwrap_or(usize::MAX)
    };
    let mut models: Vec<&Model> = MODELS.iter().rev().collect();
    models.sort_by_cached_key(|model| (distance(model), model.brand != Brand::DataCentre));
    models.iter().take(SUGGESTIONS).map(|model| model.describe()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn typed_and_pasted_names_give_their_capability() {
        let cases: &[(&str, &[&str])] = &[
            ("2.0", &["Tesla M2070", "m2090"]),
            ("3.5", &["Tesla K20Xm", "GeForce GTX TITAN", "k40"]),
            ("5.2", &["GeForce GTX TITAN X", "GTX 980 Ti"]),
            ("6.1", &["GTX 1080 Ti", "1080ti", "gtx1080", "TITAN X (Pascal)", "titanxp"]),
            ("7.0", &["Tesla V100-SXM2-16GB", "v100s", "TITAN V", "70"]),
            ("7.5", &["Tesla T4", "T400", "Quadro RTX 6000", "RTX 8000", "rtx2080ti", "NVIDIA TITAN RTX"]),
            ("8.0", &["a100", "NVIDIA A100 80GB PCIe", "a100_80gb", "gpu:a100:4", "A100-SXM4-40GB MIG 1g.5gb"]),
            ("8.6", &["A10", "A40", "NVIDIA RTX A4000", "rtxa6000", "8.6", "sm_86", "SM86", "compute_86"]),
            ("8.7", &["Jetson Orin Nano", "Orin (nvgpu)"]),
            ("8.9", &["NVIDIA L40S", "NVIDIA RTX 4000 SFF Ada Generation", "rtx6000ada", "RTX 4090"]),
            ("9.0", &["NVIDIA H100 80GB HBM3", "NVIDIA GH200 480GB", "sm_90a"]),
            ("10.0", &["B200", "sm_100", "10.0"]),
            ("12.0", &["RTX 5090", "NVIDIA RTX PRO 6000 Blackwell Server Edition", "120"]),
            ("14.0", &["14.0", "sm_140"]),
        ];
        for (capability, names) in cases {
            for name in *names {
                assert_eq!(Gpu::named(name).map(|gpu| gpu.capability), Ok(Version::leading(capability)), "{name}");
            }
        }
    }

    #[test]
    fn every_model_is_found_by_its_own_name_and_has_a_generation() {
        for model in MODELS.iter() {
            assert_eq!(Gpu::named(&model.name).unwrap().capability, Some(model.capability), "{}", model.name);
            assert!(catalogue::generation(model.capability).is_some(), "{}", model.name);
        }
    }

    #[test]
    fn unclear_names_get_suggestions() {
        let Err(Unclear::Ambiguous(names)) = Gpu::named("RTX 6000") else { panic!("RTX 6000 is ambiguous") };
        assert_eq!(names, ["Quadro RTX 6000 (7.5)", "RTX 6000 Ada (8.9)", "RTX PRO 6000 Blackwell (12.0)"]);
        assert!(matches!(Gpu::named("TITAN X"), Err(Unclear::Ambiguous(_))));
        let Err(Unclear::Unknown(names)) = Gpu::named("h1000") else { panic!("h1000 is unknown") };
        assert!(names.contains(&"H100 (9.0)".to_owned()), "{names:?}");
        for name in ["", "NVIDIA", "8.5", "Arc A770", "NVIDIA Z900"] {
            assert!(matches!(Gpu::named(name), Err(Unclear::Unknown(_))), "{name}");
        }
    }

    #[test]
    fn a_capability_gives_a_brand_only_if_no_other_shares_it() {
        assert_eq!(Gpu::named("9.0").unwrap().brand, Some(Brand::DataCentre));
        assert_eq!(Gpu::named("8.6").unwrap().brand, None);
        assert_eq!(Gpu::unknown("NVIDIA GeForce RTX 9090").brand, Some(Brand::GeForce));
    }
}

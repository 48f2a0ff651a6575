//! Driver versions, and what each offers.

use std::cmp::Ordering;
use std::fmt::{self, Display};
use std::str::FromStr;

use super::catalogue::{self, RELEASES};
use crate::format::fatbin::Version;
use crate::report::{Message, message};

/// No driver for CUDA has a lower number, and every CUDA release has.
const OLDEST_BRANCH: u32 = 100;

/// Compared by number, field by field, and shown as it was written.
#[derive(Clone, Debug)]
pub struct DriverVersion {
    fields: Vec<u32>,
    text: String,
}

/// What a user-mode driver can do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Offer {
    pub cuda: Version,
    pub ptx: Version,
    /// The driver is newer than our tables, and may offer more.
    pub is_lower_bound: bool,
}

impl DriverVersion {
    pub fn branch(&self) -> u32 {
        self.fields[0]
    }

    /// A bare branch, such as `550`, stands for its latest driver.
    pub fn is_at_least(&self, other: &DriverVersion) -> bool {
        self >= other || self.fields == [other.branch()]
    }

    pub fn offer(&self) -> Offer {
        // Betas came before some releases' first drivers. From CUDA 11 on they have the release's interface too.
        let has = |release: &&catalogue::Release| {
            self.is_at_least(&release.first_driver)
                || release.runs_from.is_some() && self.branch() == release.first_driver.branch()
        };
        let is_lower_bound = self.branch() > catalogue::newest_release().first_driver.branch();
        match RELEASES.iter().rfind(has) {
            Some(release) => Offer { cuda: release.version, ptx: release.ptx, is_lower_bound },
            None => Offer { cuda: Version::new(6, 0), ptx: Version::new(4, 0), is_lower_bound },
        }
    }
}

impl FromStr for DriverVersion {
    type Err = Message;

    fn from_str(text: &str) -> Result<Self, Message> {
        let text = text.trim().trim_start_matches(['r', 'R']);
        let is_number = |field: &str| field.bytes().all(|byte| byte.is_ascii_digit());
        let fields: Option<Vec<u32>> =
            text.split('.').map(|field| field.parse().ok().filter(|_| is_number(field))).collect();
        match fields.filter(|fields| fields.len() <= 4) {
            Some(fields) if fields[0] >= OLDEST_BRANCH => Ok(DriverVersion { fields, text: text.to_owned() }),
            Some(_) => Err(message!("{text} looks like a CUDA version, not a driver's")
                .hint("give what nvidia-smi calls Driver Version, such as 550.54.15")),
            None => {
                Err(message!("'{text}' is no driver version").hint("write it as nvidia-smi does, such as 550.54.15"))
            }
        }
    }
}

impl Display for DriverVersion {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.text)
    }
}

impl Ord for DriverVersion {
    fn cmp(&self, other: &Self) -> Ordering {
        self.fields.cmp(&other.fields)
    }
}

impl PartialOrd for DriverVersion {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for DriverVersion {
    fn eq(&self, other: &Self) -> bool {
        self.fields == other.fields
    }
}

impl Eq for DriverVersion {}

#[cfg(test)]
mod tests {
    use super::*;

    fn driver(text: &str) -> DriverVersion {
        text.parse().unwrap()
    }

    #[test]
    fn versions_compare_by_number() {
        assert!(driver("580.178.04") > driver("580.95.05"));
        assert!(driver("570.26") < driver("570.124.06"));
        assert_eq!(driver("535.104.05"), driver("535.104.5"));
    }

    #[test]
    fn a_driver_offers_the_release_of_its_branch() {
        let cases = [
            ("418.39", "10.1"),
            ("418.38", "10.0"),
            ("435.21", "10.1"),
            ("418", "10.1"),
            ("R550", "12.4"),
            ("550.40.07", "12.4"),
            ("565.57.01", "12.7"),
            ("580.178.04", "13.0"),
            ("700.1", "13.5"),
        ];
        for (text, cuda) in cases {
            assert_eq!(driver(text).offer().cuda.to_string(), cuda, "{text}");
            assert_eq!(driver(text).offer().is_lower_bound, text == "700.1");
        }
    }

    #[test]
    fn what_is_no_driver_version_is_refused() {
        for text in ["", "latest", "550.", "+550", "550.54.15-1", "99999999999", "12.4"] {
            assert!(text.parse::<DriverVersion>().is_err(), "{text}");
        }
    }
}

//! Content digests.

use std::io::{BufRead, BufReader};

use anyhow::{Result, anyhow, bail, ensure};
use oci_spec::image::{Digest, DigestAlgorithm};
use sha2::{Digest as _, Sha256, Sha512};

use crate::format::region::{Region, RegionReader};

/// Hashes a stream that should have a known digest.
#[derive(Clone)]
pub struct Hasher {
    expected: Digest,
    state: State,
}

#[derive(Clone)]
enum State {
    Sha256(Sha256),
    Sha512(Sha512),
}

impl Hasher {
    pub fn expecting(expected: &Digest) -> Result<Hasher> {
        let state = match expected.algorithm() {
            DigestAlgorithm::Sha256 => State::Sha256(Sha256::new()),
            DigestAlgorithm::Sha512 => State::Sha512(Sha512::new()),
            other => bail!("a digest uses {other}, and only sha256 and sha512 can be checked"),
        };
        Ok(Hasher { expected: expected.clone(), state })
    }

    pub fn update(&mut self, bytes: &[u8]) {
        match &mut self.state {
            State::Sha256(state) => state.update(bytes),
            State::Sha512(state) => state.update(bytes),
        }
    }

    pub fn verify(self) -> Result<()> {
        let actual = match self.state {
            State::Sha256(state) => hex(&state.finalize()),
            State::Sha512(state) => hex(&state.finalize()),
        };
        let expected = &self.expected;
        ensure!(actual == expected.digest(), "its digest is {}:{actual}, not {expected}", expected.algorithm());
        Ok(())
    }
}

/// A digest that can be checked, and so is safe as a file name too.
pub fn parse(text: &str) -> Result<Digest> {
    let digest = text.parse().map_err(|_| anyhow!("{text:?} is not a digest such as sha256: and 64 hex digits"))?;
    Hasher::expecting(&digest).map(|_| digest)
}

pub fn verify(bytes: &[u8], expected: &Digest) -> Result<()> {
    let mut hasher = Hasher::expecting(expected)?;
    hasher.update(bytes);
    hasher.verify()
}

pub fn verify_region(region: &Region, expected: &Digest) -> Result<()> {
    let mut hasher = Hasher::expecting(expected)?;
    for_each_piece(region, |bytes| hasher.update(bytes))?;
    hasher.verify()
}

/// Like [`sha256`].
pub fn of_region(region: &Region) -> Result<String> {
    let mut state = Sha256::new();
    for_each_piece(region, |bytes| state.update(bytes))?;
    Ok(hex(&state.finalize()))
}

fn for_each_piece(region: &Region, mut visit: impl FnMut(&[u8])) -> Result<()> {
    let mut reader = BufReader::with_capacity(1 << 20, RegionReader(region.clone()));
    while let count @ 1.. = reader.fill_buf()?.len() {
        visit(reader.buffer());
        reader.consume(count);
    }
    Ok(())
}

/// In hexadecimal, without the algorithm's name.
pub fn sha256(bytes: impl AsRef<[u8]>) -> String {
    hex(&Sha256::digest(bytes))
}

/// As much as people need to tell blobs apart.
pub fn short(digest: &Digest) -> &str {
    digest.digest().get(..12).unwrap_or(digest.digest())
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

//! Keeps decompressed blocks on the node's own disk, for later launches.
//!
//! A wrong block is wrong code. So the folder is private, a file is named after the image's identity, and each block
//! carries a checksum that covers that identity and its position. Anything amiss is a miss, and heals when the block is
//! written again. Readers take no lock.
//!
//! A file of version 1 starts with a sparse index: for each 64 KiB of the image, 16 slots that say where the blocks
//! that start there are kept. The blocks follow in the order in which they were first needed.

use std::fs::{self, File};
use std::io::{self, IoSlice};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, SystemTime};

use nix::sys::statfs::fstatfs;
use nix::sys::uio::pwritev;
use nix::unistd::geteuid;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::atomic_file::own_link;
use super::eviction::{DAY, Rule, evict};
use super::folders;
use crate::format::squashfs::read::BlockCache;
use crate::request::settings::speed::SpeedSettings;
use crate::sys::lock;

const FOLDER: &str = "blocks";
const VERSION: u32 = 1;
const SPAN: u64 = 64 << 10;
const SLOT_SIZE: usize = 16;
const BUCKET_SIZE: usize = 16 * SLOT_SIZE;
const CHECKSUM_SIZE: usize = 8;
const LARGEST_BLOCK: usize = 1 << 20;

/// While another server has the turn to write, this many blocks go by between attempts to get it.
const BLOCKS_BETWEEN_ATTEMPTS: usize = 64;
/// Blocks are dropped, not waited for, when the disk falls this far behind.
const MOST_PENDING: usize = 12 << 20;
/// Start-up reads less. A job that goes on is streaming data, which it would be slower to copy.
const MOST_PER_LAUNCH: u64 = 2 << 30;
/// A file that fills the whole cache is started afresh at this age, since the work may have changed.
const FULL_FILE_LIFE: Duration = DAY;
/// Room is found in steps of this size.
const GRANT: u64 = 64 << 20;
/// What is left free for others, as a part of the disk.
const SPARED_PART: u64 = 20;

/// NFS, Lustre, GPFS, BeeGFS, Ceph, PanFS, FUSE, and tmpfs, which would count against the job's memory.
const NOT_LOCAL_DISKS: [u32; 8] =
    [0x6969, 0x0bd0_0bd0, 0x4750_4653, 0x1983_0326, 0x00c3_6400, 0xaad7_aaea, 0x6573_5546, 0x0102_1994];

type Block = (u64, Arc<Vec<u8>>);

pub struct DiskBlockCache {
    settings: SpeedSettings,
    name: String,
    seed: u64,
    index_size: u64,
    /// The file as it was found by the first read.
    found: OnceLock<Option<File>>,
    pending: Mutex<Pending>,
    writing: Mutex<Writing>,
}

#[derive(Default)]
struct Pending {
    blocks: Vec<Block>,
    bytes: usize,
    /// How many of the next blocks to drop.
    skipped: usize,
}

#[derive(Default)]
struct Writing {
    turn: Option<Turn>,
    written: u64,
}

/// The right to write. One of the user's servers on a node has it at a time, which keeps the limit exact.
struct Turn {
    /// Locked.
    folder: File,
    file: File,
    end: u64,
    room: u64,
}

impl DiskBlockCache {
    pub fn new(settings: &SpeedSettings, identity: &str, image_size: u64) -> DiskBlockCache {
        DiskBlockCache {
            settings: settings.clone(),
            name: format!("{identity}.v{VERSION}"),
            seed: xxh3_64(identity.as_bytes()),
            index_size: bucket(image_size) + BUCKET_SIZE as u64,
            found: OnceLock::new(),
            pending: Mutex::default(),
            writing: Mutex::default(),
        }
    }

    fn found(&self) -> Option<&File> {
        self.found.get_or_init(|| self.open_file(&self.open_folder().ok()?, false).ok()).as_ref()
    }

    /// The only descriptor that taking and offering use.
    pub fn descriptor(&self) -> Option<RawFd> {
        self.found().map(File::as_raw_fd)
    }

    /// Writes what has been offered. A worker calls it after it has sent its reply.
    pub fn flush(&self) {
        let Ok(mut writing) = self.writing.try_lock() else { return };
        loop {
            let blocks = std::mem::take(&mut lock(&self.pending).blocks);
            if blocks.is_empty() {
                return;
            }
            let outcome = blocks.iter().try_for_each(|block| self.write(&mut writing, block));
            let mut pending = lock(&self.pending);
            pending.bytes -= blocks.iter().map(|(_, block)| block.len()).sum::<usize>();
            if let Err(error) = outcome {
                writing.turn = None;
                let skipped =
                    if error.kind() == io::ErrorKind::WouldBlock { BLOCKS_BETWEEN_ATTEMPTS } else { usize::MAX };
                *pending = Pending { skipped, ..Pending::default() };
            }
        }
    }

    /// Gives up the turn to write.
    pub fn rest(&self) {
        self.flush();
        if let Ok(mut writing) = self.writing.try_lock() {
            writing.turn = None;
        }
    }

    fn write(&self, writing: &mut Writing, (position, block): &Block) -> io::Result<()> {
        let turn = match &mut writing.turn {
            Some(turn) => turn,
            none => none.insert(self.take_turn()?),
        };
        let size = (block.len() + CHECKSUM_SIZE) as u64;
        if turn.room < size {
            turn.room = self.find_room(turn, size)?;
        }
        writing.written += size;
        if writing.written > MOST_PER_LAUNCH {
            return Err(io::ErrorKind::QuotaExceeded.into());
        }
        let slots = read_slots(&turn.file, *position)?;
        let Some(index) = slots.iter().position(|slot| slot.length == 0 || slot.names(*position)) else {
            return Ok(());
        };
        let checksum = self.checksum(*position, block);
        pwritev(&turn.file, &[IoSlice::new(block), IoSlice::new(&checksum)], turn.end as i64)?;
        let slot = Slot { position: *position as u32, length: block.len() as u32, offset: turn.end };
        (turn.end, turn.room) = (turn.end + size, turn.room - size);
        turn.file.write_all_at(&slot.to_bytes(), bucket(*position) + (index * SLOT_SIZE) as u64)
    }

    fn take_turn(&self) -> io::Result<Turn> {
        let path = folders::node(&self.settings);
        let disk = path.ancestors().find_map(|folder| nix::sys::statfs::statfs(folder).ok());
        let is_local = disk.is_some_and(|disk| !NOT_LOCAL_DISKS.contains(&(disk.filesystem_type().0 as u32)));
        if !is_local && self.settings.chosen_node_cache().is_none()
            || self.settings.node_cache_limit() <= self.index_size
        {
            return Err(io::ErrorKind::Unsupported.into());
        }
        folders::make_private(&path)
            .and_then(|()| folders::make_private(&path.join(FOLDER)))
            .map_err(io::Error::other)?;
        let folder = self.open_folder()?;
        folder.try_lock()?;
        let file = self.open_file(&folder, true)?;
        let end = file.metadata()?.len().max(self.index_size);
        file.set_len(end)?;
        Ok(Turn { folder, file, end, room: 0 })
    }

    /// Evicts other images' files, least recently used first, and returns how much may be written.
    fn find_room(&self, turn: &Turn, least: u64) -> io::Result<u64> {
        let (folder, limit) = (own_link(&turn.folder), self.settings.node_cache_limit());
        let ours = folder.join(&self.name);
        let wanted = GRANT.min(limit / 16).max(least);
        let others = evict(&folder, &Rule::per_image(limit.saturating_sub(turn.end + wanted)), Some(&ours));
        let room = limit.saturating_sub(others + turn.end).min(wanted);
        let status = turn.file.metadata()?;
        if room < least && status.created().is_ok_and(|made| made.elapsed().is_ok_and(|age| age > FULL_FILE_LIFE)) {
            fs::remove_file(&ours)?;
        }
        let disk = fstatfs(&turn.file)?;
        let spare = disk
            .blocks_available()
            .saturating_sub(disk.blocks() / SPARED_PART)
            .saturating_mul(disk.block_size() as u64);
        // A file that `cache clean` removed must not go on filling the disk unseen.
        Some(room.min(spare))
            .filter(|&room| room >= least && status.nlink() > 0)
            .ok_or(io::ErrorKind::StorageFull.into())
    }

    /// The checks are made on the open folder, so that nobody can swap it afterwards.
    fn open_folder(&self) -> io::Result<File> {
        let flags = libc::O_DIRECTORY | libc::O_NOFOLLOW;
        let folder = File::options().read(true).custom_flags(flags).open(folders::node(&self.settings).join(FOLDER))?;
        let status = folder.metadata()?;
        let is_private = status.uid() == geteuid().as_raw() && status.mode() & 0o077 == 0;
        is_private.then_some(folder).ok_or(io::ErrorKind::PermissionDenied.into())
    }

    fn open_file(&self, folder: &File, to_write: bool) -> io::Result<File> {
        let mut options = File::options();
        options
            .read(true)
            .write(to_write)
            .create(to_write)
            .mode(0o600)
            .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK);
        let file = options.open(own_link(folder).join(&self.name))?;
        // Eviction goes by this time.
        let _ = file.set_modified(SystemTime::now());
        Ok(file)
    }

    fn checksum(&self, position: u64, block: &[u8]) -> [u8; CHECKSUM_SIZE] {
        xxh3_64_with_seed(block, self.seed ^ position).to_le_bytes()
    }
}

impl BlockCache for DiskBlockCache {
    fn take(&self, position: u64) -> Option<Vec<u8>> {
        let file = self.found()?;
        let slot = read_slots(file, position).ok()?.into_iter().find(|slot| slot.names(position))?;
        let length = Some(slot.length as usize).filter(|length| (1..=LARGEST_BLOCK).contains(length))?;
        let mut block = vec![0; length + CHECKSUM_SIZE];
        file.read_exact_at(&mut block, slot.offset).ok()?;
        let is_intact = block[length..] == self.checksum(position, &block[..length]);
        block.truncate(length);
        is_intact.then_some(block)
    }

    fn offer(&self, position: u64, block: &Arc<Vec<u8>>) {
        let mut pending = lock(&self.pending);
        if pending.skipped > 0 {
            pending.skipped -= 1;
        } else if pending.bytes < MOST_PENDING {
            pending.blocks.push((position, block.clone()));
            pending.bytes += block.len();
        }
    }
}

struct Slot {
    /// The low bits are enough to tell the blocks of one bucket apart.
    position: u32,
    length: u32,
    offset: u64,
}

impl Slot {
    fn from_bytes(bytes: &[u8; SLOT_SIZE]) -> Slot {
        let bits = u128::from_le_bytes(*bytes);
        Slot { position: bits as u32, length: (bits >> 32) as u32, offset: (bits >> 64) as u64 }
    }

    fn to_bytes(&self) -> [u8; SLOT_SIZE] {
        (u128::from(self.position) | u128::from(self.length) << 32 | u128::from(self.offset) << 64).to_le_bytes()
    }

    fn names(&self, position: u64) -> bool {
        self.position == position as u32
    }
}

fn bucket(position: u64) -> u64 {
    position / SPAN * BUCKET_SIZE as u64
}

/// A slot that names a block of another bucket is damaged, and counts as free.
fn read_slots(file: &File, position: u64) -> io::Result<Vec<Slot>> {
    let mut bytes = [0; BUCKET_SIZE];
    file.read_exact_at(&mut bytes, bucket(position))?;
    let slots = bytes.as_chunks().0.iter().map(Slot::from_bytes);
    let belongs = |slot: &Slot| u64::from(slot.position ^ position as u32) < SPAN;
    Ok(slots.map(|slot| Slot { length: if belongs(&slot) { slot.length } else { 0 }, ..slot }).collect())
}

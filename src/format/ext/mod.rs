//! A read-only ext2, ext3 and ext4 reader.

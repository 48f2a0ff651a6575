//! What an ELF file is and what it loads.

//! Lists and reads local files. Everything here blocks.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;

use bytes::Bytes;
use datafusion::common::{Result, exec_err};

use super::failure::{changed, deleted};
use super::{Children, Entry, Pinned, Version};

fn version(found: &Metadata) -> Version {
    Version::Stamp(format!("{:x}-{:x}.{:x}", found.ino(), found.mtime(), found.mtime_nsec()))
}

fn pin(path: String, found: &Metadata) -> Pinned {
    // A tool can rewrite a file and put back its time of modification, but not its time of change. That also moves
    // with a new link or mode, so it is no reason to fail a query.
    let generation = (found.ctime() as u64) << 30 ^ found.ctime_nsec() as u64;
    Pinned { path, size: found.len(), version: version(found), generation, staged: None }
}

pub fn entry(path: &str) -> Result<Entry> {
    match fs::metadata(path) {
        Ok(found) if found.is_dir() => Ok(Entry::Folder),
        Ok(found) if found.is_file() => Ok(Entry::File(pin(path.to_owned(), &found))),
        Ok(_) => exec_err!("it is neither a regular file nor a folder"),
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(Entry::Missing),
        Err(cause) => Err(cause.into()),
    }
}

/// Follows links. Leaves out pipes, devices, broken links and whatever is deleted meanwhile.
pub fn children(folder: &str) -> Result<Children> {
    let mut children = Children::default();
    let entries = match fs::read_dir(folder) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(children),
        entries => entries?,
    };
    for entry in entries {
        let entry = entry?;
        let Ok(path) = entry.path().into_os_string().into_string() else {
            return exec_err!("the name {} is not UTF-8", entry.file_name().display());
        };
        match if entry.file_type()?.is_symlink() { fs::metadata(&path) } else { entry.metadata() } {
            Ok(found) if found.is_dir() => children.folders.push(path),
            Ok(found) if found.is_file() && !is_unfinished(&path) => children.files.push(pin(path, &found)),
            Err(cause) if cause.kind() != ErrorKind::NotFound => return exec_err!("{path}: {cause}"),
            _ => {}
        }
    }
    children.folders.sort();
    children.files.sort_by(|a, b| a.path.cmp(&b.path));
    Ok(children)
}

/// `object_store` writes a file as `name#1`, and renames it when it is whole.
fn is_unfinished(path: &str) -> bool {
    path.rsplit_once('#').is_some_and(|(_, end)| !end.is_empty() && end.bytes().all(|byte| byte.is_ascii_digit()))
}

pub fn read(file: &Pinned, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
    let mut opened = match File::open(&file.path) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => return Err(deleted()),
        opened => opened?,
    };
    let read: io::Result<_> = ranges.iter().map(|range| read_range(&mut opened, range)).collect();
    // A file can be rewritten while it is being read, so the version is compared afterwards.
    let now = opened.metadata()?;
    if now.len() != file.size || version(&now) != file.version {
        return Err(changed());
    }
    Ok(read?)
}

fn read_range(file: &mut File, range: &Range<u64>) -> io::Result<Bytes> {
    let length = range.end - range.start;
    let mut bytes = Vec::with_capacity(length as usize);
    file.seek(SeekFrom::Start(range.start))?;
    match file.take(length).read_to_end(&mut bytes)? as u64 {
        read if read == length => Ok(bytes.into()),
        _ => Err(ErrorKind::UnexpectedEof.into()),
    }
}

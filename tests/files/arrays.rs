//! Arrays as NumPy writes them (`tests/data/npy/make.py`), damaged ones, and what a failed write leaves.

use std::fs;
use std::path::{Path, PathBuf};

use ringmail::{DType, ErrorKind, Tensor, bf16, f16, npy};
use tempfile::tempdir;

use crate::with_file;

fn sample(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/npy").join(name)
}

fn kinds() -> Vec<(String, Tensor)> {
    let strings = |texts: &[&str]| texts.iter().map(|text| text.to_string()).collect::<Vec<_>>();
    let arrays = [
        ("fortran", Tensor::new([2, 3, 4], (0..24u8).map(f32::from).collect()).unwrap()),
        ("big", Tensor::new([2, 3, 4], (0..24i64).collect()).unwrap()),
        ("half", Tensor::scalar(f16::from_f32(1.5))),
        ("flags", vec![true, false].into()),
        ("words", Tensor::new([2, 2], strings(&["é", "", "two", "😀"])).unwrap()),
        ("ascii", strings(&["ab", "c"]).into()),
        ("empty", Tensor::zeros(DType::U16, [0, 3]).unwrap()),
    ];
    arrays.map(|(name, tensor)| (name.to_string(), tensor)).into()
}

fn array_file(descr: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let header = format!("{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}}}\n");
    [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), data].concat()
}

#[test]
fn numpys_files_are_read() {
    assert_eq!(npy::read_archive(sample("kinds.npz")).unwrap(), kinds());
    let sevens = [1, 2, 3].map(|major| (format!("é/v{major}"), Tensor::from(vec![7i32])));
    assert_eq!(npy::read_archive(sample("versions.npz")).unwrap(), sevens);
    let from_python_2 = array_file("'|b1'", "(1L, 2L)", &[0, 9]);
    assert_eq!(with_file(&from_python_2, npy::read).unwrap(), Tensor::new([1, 2], vec![false, true]).unwrap());
}

#[test]
fn what_is_written_reads_back() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("out");
    let mut arrays = kinds();
    arrays.extend(
        ["gpu_0/w", "../up", "/root", "a\\b", "x.npy", "dir/", ""].map(|name| (name.into(), Tensor::scalar(1u8))),
    );
    npy::write_archive(&path, arrays.iter().map(|(name, tensor)| (name, tensor))).unwrap();
    assert_eq!(npy::read_archive(&path).unwrap(), arrays);
    for (_, tensor) in arrays {
        npy::write(&path, &tensor).unwrap();
        assert_eq!(npy::read(&path).unwrap(), tensor);
    }
    npy::write(&path, &Tensor::scalar(bf16::from_f32(-2.5))).unwrap();
    assert_eq!(npy::read(&path).unwrap(), Tensor::scalar(-2.5f32));
}

#[test]
fn errors_name_the_file_and_the_cause() {
    for (bytes, expected) in [
        (vec![], "the file is empty; expected an npy array"),
        (b"version https://git-lfs".to_vec(), "a Git LFS pointer"),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\xff".to_vec(), "the header claims 4294967295 bytes"),
        (fs::read(sample("kinds.npz")).unwrap(), "such as an npz file"),
        (array_file("'<f4'", "(1000000000000,)", &[0; 4]), "cut off: expected 4000000000000 bytes of data"),
        (array_file("'<f4'", "(9999999999999, 9999999999999)", &[]), "is too large"),
        (array_file("'<f4'", "()", &[0; 5]), "damaged: expected 4 bytes of data for shape [], found 5"),
        (array_file("'<f4'", "(-1,)", &[]), "expected a tuple"),
        (array_file("'<c8'", "()", &[0; 8]), "holds complex numbers"),
        (array_file("[('a', '<f4')]", "()", &[0; 4]), "holds records"),
        (array_file("'<U1'", "()", &[0xff; 4]), "expected string 0 to be valid Unicode"),
    ] {
        let error = with_file(&bytes, npy::read).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::File);
        assert!(error.to_string().contains("given: ") && error.to_string().contains(expected), "{error}");
    }
    let pickled = npy::read_archive(sample("pickled.npz")).unwrap_err().to_string();
    assert!(pickled.contains("pickled.npz: array `ragged`: the array holds pickled Python objects"), "{pickled}");
}

#[test]
fn a_cut_or_damaged_archive_never_gives_other_values() {
    let folder = tempdir().unwrap();
    let (path, tensor) = (folder.path().join("out.npz"), Tensor::from(vec![1.0f32, 2.0]));
    npy::write_archive(&path, [("x", &tensor)]).unwrap();
    let whole = fs::read(&path).unwrap();
    for at in 0..whole.len() {
        let mut damaged = whole.clone();
        damaged[at] ^= 0x55;
        for bytes in [&whole[..at], &damaged] {
            let arrays = with_file(bytes, npy::read_archive).unwrap_or_default();
            assert!(arrays.iter().all(|(_, read)| *read == tensor), "byte {at}");
        }
    }
}

#[test]
fn a_failed_write_leaves_the_old_file_and_nothing_else() {
    let folder = tempdir().unwrap();
    let (path, tensor) = (folder.path().join("out.npz"), Tensor::scalar(1u8));
    fs::write(&path, "old").unwrap();
    let error = npy::write_archive(&path, [("x", &tensor), ("x", &tensor)]).unwrap_err();
    assert!(error.to_string().ends_with("array `x`: the name is given twice"), "{error}");
    assert_eq!(fs::read(&path).unwrap(), b"old");
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}

#[cfg(unix)]
#[test]
fn a_write_keeps_links_and_permissions() {
    use std::os::unix::fs::{PermissionsExt, symlink};

    let folder = tempdir().unwrap();
    let [plain, new, link] = ["plain", "new", "link"].map(|name| folder.path().join(name));
    let mode = |path: &Path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    fs::write(&plain, "").unwrap();
    npy::write(&new, &Tensor::scalar(1u8)).unwrap();
    assert_eq!(mode(&new), mode(&plain));

    fs::set_permissions(&plain, fs::Permissions::from_mode(0o640)).unwrap();
    symlink(&plain, &link).unwrap();
    npy::write(&link, &Tensor::scalar(2u8)).unwrap();
    assert_eq!((npy::read(&plain).unwrap(), mode(&plain), link.is_symlink()), (Tensor::scalar(2u8), 0o640, true));
}

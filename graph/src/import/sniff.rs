//! Guesses what a file is from its first bytes.

use std::borrow::Cow;

use encoding_rs::{Encoding, UTF_8};

/// Text that starts with a byte-order mark, as UTF-8 without the mark. Anything else comes back unchanged.
pub fn without_bom(bytes: &[u8]) -> Cow<'_, [u8]> {
    match Encoding::for_bom(bytes) {
        None => Cow::Borrowed(bytes),
        Some((encoding, mark)) if encoding == UTF_8 => Cow::Borrowed(&bytes[mark..]),
        Some((encoding, mark)) => {
            Cow::Owned(encoding.decode_without_bom_handling(&bytes[mark..]).0.into_owned().into_bytes())
        }
    }
}

/// What is wrong, if the file is one of those that get passed in place of a net.
pub(super) fn other_format(bytes: &[u8]) -> Option<String> {
    let text = bytes.trim_ascii_start();
    let says = |word: &str| text.get(..word.len()).is_some_and(|start| start.eq_ignore_ascii_case(word.as_bytes()));
    let what = match bytes {
        [] => "empty",
        _ if says("version https://git-lfs") => "a Git LFS pointer (`git lfs pull` fetches the real file)",
        _ if ["<!doctype", "<!--", "<html", "<head", "<body", "<?xml"].into_iter().any(says) => {
            "a web page (download the raw file)"
        }
        _ if says("ir_version:") => "an ONNX model in text form (save it as a binary .onnx file)",
        [b'P', b'K', 3, 4, ..] => "a zip archive, such as an npz file or a PyTorch checkpoint",
        [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => "a NumPy array",
        [0x1f, 0x8b, ..] => "compressed with gzip (unpack it first)",
        [0x80, 2..=5, ..] => "a Python pickle",
        [0, 1..=0x7f, 0, 1..=0x7f, ..] | [1..=0x7f, 0, 1..=0x7f, 0, 1..=0x7f, 0, ..] => {
            "UTF-16 with no byte-order mark (save it as UTF-8)"
        }
        _ => return None,
    };
    Some(format!("the file is {what}; expected an ONNX model or a Caffe2 net, text or binary"))
}

/// Whether the file starts with control characters, such as the tag of an op, that text does not have.
pub(super) fn looks_binary(bytes: &[u8]) -> bool {
    const LOOKED_AT: usize = 256;
    // No field of a binary net starts like a comment, a field's name or a terminal's colour code.
    !matches!(bytes.first(), Some(b'#' | b'a'..=b'z' | 0x1b))
        && bytes.iter().take(LOOKED_AT).any(|byte| matches!(byte, 0..=0x08 | 0x0e..=0x1f))
}

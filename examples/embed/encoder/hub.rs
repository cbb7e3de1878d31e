//! Downloads a model's files from the Hugging Face hub, once.

use std::env;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use ureq::tls::{RootCerts, TlsConfig};

use super::Result;

/// The folder in the user's cache that holds these files of a repository. `HF_ENDPOINT` names a mirror.
pub fn fetch(repository: &str, files: &[&str]) -> Result<PathBuf> {
    let cache = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cache")));
    let folder = cache.ok_or("there is no home folder to keep the model in")?.join("ringmail/models").join(repository);
    let hub = env::var("HF_ENDPOINT").unwrap_or_else(|_| "https://huggingface.co".into());
    for file in files.iter().filter(|file| !folder.join(file).exists()) {
        let url = format!("{}/{repository}/resolve/main/{file}", hub.trim_end_matches('/'));
        eprintln!("downloading {url}");
        download(&url, &folder.join(file))
            .map_err(|error| format!("cannot download {url}: {error}; `--model FOLDER` reads a copy of your own"))?;
    }
    Ok(folder)
}

/// The file appears whole or not at all, so a broken download is tried again the next time.
fn download(url: &str, path: &Path) -> Result<()> {
    #[allow(
        deprecated,
        reason = "it lacks post-quantum key exchange, but the files are public and Zenoh builds it anyway"
    )]
    let cryptography = Arc::new(rustls::crypto::ring::default_provider());
    let tls =
        TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).unversioned_rustls_crypto_provider(cryptography);
    let config = ureq::Agent::config_builder().tls_config(tls.build()).timeout_connect(Some(Duration::from_secs(30)));
    let response = config.build().new_agent().get(url).call()?;

    let folder = path.parent().ok_or("the file has no folder")?;
    std::fs::create_dir_all(folder)?;
    let mut partial = tempfile::NamedTempFile::new_in(folder)?;
    std::io::copy(&mut response.into_body().into_reader(), &mut partial)?;
    partial.persist(path)?;
    Ok(())
}

//! The name of a place where ops run.

use std::cmp::Ordering;
use std::fmt;
use std::num::NonZeroU16;
use std::str::FromStr;

use parking_lot::RwLock;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::ParseError;

const LONGEST_NAME: usize = 64;

/// Every host name that the process has met. They are kept for good, so that a device can stay a small number.
static NAMES: RwLock<Vec<&'static str>> = RwLock::new(Vec::new());

/// The name of a worker on another host.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct HostName(NonZeroU16);

impl HostName {
    /// Refuses text that cannot be a host's name.
    pub fn check(name: &str) -> Result<(), String> {
        let is_fit = |c: char| !c.is_control() && !c.is_whitespace() && !"/=`".contains(c);
        if (1..=LONGEST_NAME).contains(&name.len()) && name.chars().all(is_fit) {
            return Ok(());
        }
        let shown: String = name.chars().take(2 * LONGEST_NAME).collect();
        Err(format!("{shown:?} is not a host's name; expected 1 to {LONGEST_NAME} bytes with no space, `/` or `=`"))
    }

    /// The name.
    pub fn as_str(self) -> &'static str {
        NAMES.read()[usize::from(self.0.get()) - 1]
    }

    /// A number above zero that no other name has in this process.
    pub fn number(self) -> u16 {
        self.0.get()
    }
}

impl FromStr for HostName {
    type Err = String;

    fn from_str(name: &str) -> Result<HostName, String> {
        HostName::check(name)?;
        let mut names = NAMES.write();
        let position = names.iter().position(|known| *known == name).unwrap_or(names.len());
        let number = u16::try_from(position + 1).ok().and_then(NonZeroU16::new);
        let number = number.ok_or_else(|| format!("`{name}` is one host name too many; a process has {}", u16::MAX))?;
        if position == names.len() {
            names.push(String::from(name).leak());
        }
        Ok(HostName(number))
    }
}

impl Ord for HostName {
    /// By name, so that the order does not depend on which was met first.
    fn cmp(&self, other: &HostName) -> Ordering {
        if self == other { Ordering::Equal } else { self.as_str().cmp(other.as_str()) }
    }
}

impl PartialOrd for HostName {
    fn partial_cmp(&self, other: &HostName) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl fmt::Display for HostName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl fmt::Debug for HostName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Where an op runs or a tensor lives. It is written `cpu` or `gpu:N`, and on another host `NAME/cpu` or `NAME/gpu:N`.
/// It serializes as that text.
///
/// ```
/// # use ringmail_devices as ringmail;
/// let device: ringmail::Device = "tower/gpu:1".parse()?;
/// assert_eq!((device.host(), device.gpu_index()), (Some("tower"), Some(1)));
/// # Ok::<(), ringmail::ParseError>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Default)]
pub struct Device {
    host: Option<HostName>,
    is_gpu: bool,
    /// Zero for a CPU.
    index: u32,
}

impl Device {
    /// This host's pool of worker threads, and its memory.
    pub const CPU: Device = Device { host: None, is_gpu: false, index: 0 };

    /// This host's GPU with this number.
    pub const fn gpu(index: u32) -> Device {
        Device { host: None, is_gpu: true, index }
    }

    /// Whether this is the CPU of this host. Another host's is not.
    #[doc(hidden)]
    pub const fn is_cpu(self) -> bool {
        !self.is_gpu && self.host.is_none()
    }

    /// The GPU's number on its host, if this is a GPU.
    pub const fn gpu_index(self) -> Option<u32> {
        if self.is_gpu { Some(self.index) } else { None }
    }

    /// The name of its host, unless that is this one.
    pub fn host(self) -> Option<&'static str> {
        self.host.map(HostName::as_str)
    }
}

/// What the engine's own crates need of a device. It is a trait so that it stays out of the public API.
#[doc(hidden)]
pub trait DeviceInternals {
    /// Its host, unless that is this one.
    fn host_name(self) -> Option<HostName>;
    /// The same kind and number of device on `host`.
    fn on_host(self, host: Option<HostName>) -> Device;
    /// The CPU of its host.
    fn own_cpu(self) -> Device;
}

impl DeviceInternals for Device {
    #[inline]
    fn host_name(self) -> Option<HostName> {
        self.host
    }

    #[inline]
    fn on_host(self, host: Option<HostName>) -> Device {
        Device { host, ..self }
    }

    #[inline]
    fn own_cpu(self) -> Device {
        Device::CPU.on_host(self.host)
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let host = self.host.map(|host| format!("{host}/")).unwrap_or_default();
        match self.gpu_index() {
            None => f.pad(&(host + "cpu")),
            Some(index) => f.pad(&format!("{host}gpu:{index}")),
        }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Device {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Device, ParseError> {
        let (host, local) = text.split_once('/').map_or((None, text), |(host, local)| (Some(host), local));
        let gpu = || local.strip_prefix("gpu:").and_then(|index| index.parse().ok()).map(Device::gpu);
        let device = (local == "cpu").then_some(Device::CPU).or_else(gpu).ok_or_else(|| {
            format!("`{text}` is not a device; expected `cpu` or `gpu:N`, after `NAME/` for another host")
        });
        device.and_then(|device| Ok(device.on_host(host.map(str::parse).transpose()?))).map_err(ParseError::new)
    }
}

impl Serialize for Device {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Device {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Device, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn devices_print_as_they_parse_and_sort_by_host_name() {
        let texts = ["cpu", "gpu:0", "gpu:10", "alder/cpu", "alder/gpu:1", "birch/cpu"];
        let mut devices: Vec<Device> = texts.iter().rev().map(|text| text.parse().unwrap()).collect();
        devices.sort();
        assert_eq!(devices.iter().map(Device::to_string).collect::<Vec<_>>(), texts);
        assert_eq!(devices.iter().filter(|device| device.is_cpu()).count(), 1);
        assert_eq!(size_of::<Option<Device>>(), 8);
        for text in ["", "alder", "/cpu", "a b/cpu", "a/b/cpu", "alder/gpu:-1"] {
            assert!(text.parse::<Device>().is_err(), "{text}");
        }
    }
}

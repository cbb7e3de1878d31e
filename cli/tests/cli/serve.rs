//! `ringmail serve`. The crate `ringmail-serve` has the tests of its routes.

use crate::folder::{Folder, assert_mentions};

fn scale(factor: u32) -> String {
    format!("op {{ type: 'Scale' input: 'x' output: 'y' arg {{ name: 'scale' f: {factor} }} }}")
}

#[test]
fn what_cannot_be_served_is_refused_before_it_is_ready() {
    let folder = Folder::with(&[("net", &scale(2)), ("wrong.toml", "[limits]\nbody = 1")]);
    for (words, part) in [
        ("", "nothing to serve"),
        ("net", "NAME=PATH"),
        ("a=net a=net", "twice"),
        ("a=net b=absent", "absent"),
        ("a=net --settings wrong.toml", "wrong.toml"),
        ("a=net --virtual-time", "virtual time"),
    ] {
        assert_mentions(&folder.expect(2, &format!("serve --listen 127.0.0.1:0 {words}")).stderr, &[part]);
    }
}

#[cfg(unix)]
#[test]
fn a_hangup_loads_the_models_again_and_a_sigterm_stops_the_server() {
    use std::io::{BufRead, BufReader, Read, Write};
    use std::process::{Child, Command, Stdio};

    struct Running(Child);
    impl Drop for Running {
        fn drop(&mut self) {
            _ = self.0.kill().and_then(|()| self.0.wait());
        }
    }

    let folder = Folder::with(&[("net", &scale(2))]);
    let mut command = folder.command("serve m=net --listen 127.0.0.1:0");
    let mut server = Running(command.env("RINGMAIL_API_KEY", "key").stdout(Stdio::piped()).spawn().unwrap());
    let line = BufReader::new(server.0.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let (address, pid) = (line.strip_prefix("ready ").unwrap(), server.0.id());
    let ask = |key: &str| {
        let body = r#"{"inputs": [{"name": "x", "datatype": "FP32", "shape": [], "data": [1]}]}"#;
        let head = format!("authorization: Bearer {key}\r\ncontent-length: {}", body.len());
        let (mut stream, mut answer) = (std::net::TcpStream::connect(address).unwrap(), String::new());
        write!(stream, "POST /v2/models/m/infer HTTP/1.0\r\n{head}\r\n\r\n{body}").unwrap();
        stream.read_to_string(&mut answer).map(|_| answer).unwrap()
    };
    let signal =
        |name| assert!(Command::new("sh").args(["-c", &format!("kill -{name} {pid}")]).status().unwrap().success());
    let until = |holds: &mut dyn FnMut() -> bool| {
        let pause = |_: &u32| std::thread::sleep(std::time::Duration::from_millis(10));
        assert!((0..6000).inspect(pause).any(|_| holds()));
    };
    assert_mentions(&ask("other"), &["401"]);
    assert_mentions(&ask("key"), &["[2.0]"]);

    folder.write("net", scale(3));
    signal("HUP");
    until(&mut || ask("key").contains("[3.0]"));
    signal("TERM");
    until(&mut || server.0.try_wait().unwrap().is_some());
    assert_eq!(server.0.wait().unwrap().code(), Some(0));
}

//! The report's page, in headless Chromium.

use std::fs;

use serde_json::{Value, json};

use crate::extras::tool;
use crate::folder::Folder;

/// Traces a net, opens its page, and gives what `visit` returns there. `None` means that there is no browser.
fn visit(net: &str, runs: usize, visit: &str) -> Option<Value> {
    let mut browser = tool(&["chromium", "chromium-browser", "google-chrome"])?;
    let folder = Folder::with(&[("net", net)]);
    folder.expect(0, &format!("run net --virtual-time --workers 2 --runs {runs} --trace t.json"));
    folder.expect(0, "report t.json --html page.html");
    let script = format!("<script>{}\nreply(() => {{ {visit} }});</script></body>", include_str!("page.js"));
    folder.write("page.html", fs::read_to_string(folder.path("page.html")).unwrap().replace("</body>", &script));

    browser.args(["--headless", "--disable-gpu", "--no-first-run", "--window-size=1300,900", "--timeout=120000"]);
    browser.args(["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]);
    browser
        .arg("--host-resolver-rules=MAP * ~NOTFOUND")
        .arg(format!("--user-data-dir={}", folder.path("profile").display()));
    #[cfg(unix)]
    if std::os::unix::fs::MetadataExt::uid(&fs::metadata(folder.path("net")).unwrap()) == 0 {
        // Chromium does not start as root with its sandbox.
        browser.arg("--no-sandbox");
    }
    let output = browser.arg("--dump-dom").arg(folder.path("page.html")).output().unwrap();
    let dom = String::from_utf8_lossy(&output.stdout);
    let reply =
        dom.split_once("<script id=\"reply\" type=\"text/plain\">").and_then(|(_, rest)| rest.split_once("</script>"));
    let (reply, _) = reply.unwrap_or_else(|| panic!("no reply: {}", String::from_utf8_lossy(&output.stderr)));
    Some(serde_json::from_str(reply).unwrap())
}

#[test]
fn names_with_markup_are_shown_as_text_and_the_critical_path_is_marked() {
    const NAME: &str = "</script><img src=x onerror=window.broken=1><!--<script>&amp;{data}";
    let net = include_str!("../../../nets/basics/read-after-read.pbtxt")
        .replace("third", NAME)
        .replace("read-after-read", NAME);
    let script = "return {
        title: text('h1'), path: column('Critical path', 2), tip: hover(0.7, 0), markup: count('img') + count('script'),
        broken: 'broken' in window, fetched: performance.getEntriesByType('resource').length,
        marked: [1, 2].flatMap((row) => [0.2, 0.6].map((at) => hover(at, row))).filter((tip) => tip.includes('critical')).length,
        outlines: drawing(() => click('show-run')).rect,
    };";
    let Some(seen) = visit(&net, 1, script) else { return };
    let expected = json!({
        "title": format!("{NAME}, run 0"), "path": ["first", NAME], "tip": format!("op 2: Sleep {NAME}\n150 ms, from 100 ms"),
        "markup": 3, "broken": false, "fetched": 0, "marked": 2, "outlines": 2,
    });
    assert_eq!(seen, expected);
}

#[test]
fn with_100_000_events_a_frame_draws_only_what_pixels_can_show_and_zooming_finds_one_op() {
    let op =
        |index| format!("op {{ type: 'Sleep' name: 'n{index}' input: 'a' output: 'a' arg {{ name: 'ms' i: 1 }} }}\n");
    let net = op(0).replace("input: 'a'", "") + &(1..5000).map(op).collect::<String>();
    let script = "
        const whole = drawing(() => click('show-all'));
        const ranges = [text('#range')];
        click('show-run');
        for (let turn = 0; turn < 7; turn++) wheel(0.5, -400);
        const tip = hover(0.5, 1);
        drag(0.9, 0.1);
        const dragged = hover(0.5, 1);
        click('zoom-out');
        document.querySelector('tbody tr').click();
        ranges.push(text('#range'));
        return { boxes: whole.fillRect + whole.rect, nodes: count('*'), tip, hasMoved: dragged !== tip, ranges };";
    let Some(seen) = visit(&net, 20, script) else { return };
    assert!(
        (1000..3000).contains(&seen["boxes"].as_u64().unwrap()) && seen["nodes"].as_u64().unwrap() < 3000,
        "{seen}"
    );
    let tip = seen["tip"].as_str().unwrap();
    assert!((2490..2510).any(|op| tip.starts_with(&format!("op {op}: Sleep n{op}\n1 ms"))), "{tip}");
    assert_eq!((&seen["hasMoved"], &seen["ranges"]), (&json!(true), &json!(["102 s in view", "1.5 ms in view"])));
}

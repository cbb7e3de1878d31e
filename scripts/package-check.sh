#!/usr/bin/env bash
# Tries a release as a stranger would get it, outside the checkout: from the packages, and from a git URL. Each time the
# installed command must run a net, and a new crate must run the README's example without compiling the command line.
#
# It checks the last commit, so the checkout must be clean. It builds the project several times over.
set -euo pipefail
cd "$(dirname "$0")/.."
checkout=$PWD
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$checkout/target} CARGO_PROFILE_DEV_DEBUG=false CARGO_INCREMENTAL=0
version=$(cargo pkgid ringmail | sed 's/.*[#@]//')
commit=$(git rev-parse HEAD)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

step() {
  printf '\n== %s (at %d s)\n' "$1" "$SECONDS"
}

# try_command SOURCE...: the flags that tell `cargo install` where it is.
try_command() {
  rm -rf installed
  cargo install --debug --locked --root installed "$@"
  installed/bin/ringmail --version | grep -x "ringmail $version"
  installed/bin/ringmail run "$unpacked/nets/tiny-inception.pbtxt"
}

# try_library DEPENDENCY: as Cargo.toml gives it.
try_library() {
  rm -rf user
  cargo new --quiet --vcs none user
  echo "ringmail = $1" >>user/Cargo.toml
  # So that the other dependencies have the versions which are already built.
  cp "$unpacked/Cargo.lock" user
  awk '/^```rust/ { inside = 1; next } inside && /^```/ { exit } inside' "$unpacked/README.md" >user/src/main.rs
  cargo run --manifest-path user/Cargo.toml | grep "letters a word"
  cargo tree --manifest-path user/Cargo.toml --prefix none >dependencies
  if grep -E '^(clap|indicatif|rustls|tokenizers) ' dependencies; then
    echo "error: a user of the library compiles the above" >&2
    exit 1
  fi
}

step "Packing"
cargo package --workspace --locked
cd "$scratch"
unpacked=$scratch/ringmail-$version
mkdir .cargo
echo "[patch.crates-io]" >.cargo/config.toml
for name in ringmail{,-actors,-cli,-cluster,-cuda,-devices,-generate,-graph,-ops,-ort,-serve,-trace}; do
  tar xzf "$CARGO_TARGET_DIR/package/$name-$version.crate"
  ls "$name-$version"/{LICENSE-APACHE,LICENSE-MIT,README.md} >/dev/null
  # The unpacked crates stand in for a registry.
  [[ $name == *-cli ]] || echo "$name = { path = '$scratch/$name-$version' }" >>.cargo/config.toml
done

step "The command, from the packages"
# This points the package's lock file at the unpacked crates, and changes nothing else in it.
cargo tree --manifest-path "ringmail-cli-$version/Cargo.toml" >/dev/null
try_command --path "ringmail-cli-$version"
step "The library, from the packages"
try_library "'$version'"

rm -r .cargo
step "The command, from a git URL"
try_command --git "file://$checkout" --rev "$commit" ringmail-cli
step "The library, from a git URL"
try_library "{ git = 'file://$checkout', rev = '$commit' }"

step "Passed"

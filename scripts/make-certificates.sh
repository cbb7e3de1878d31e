#!/usr/bin/env bash
# Makes a certificate for one host, and on first use the authority that signs it. Needs openssl.
#
#   make-certificates.sh FOLDER NAME [ADDRESS...]
#
# It writes FOLDER/NAME.pem and FOLDER/NAME.key. A worker needs each address or DNS name that others call it by.
set -euo pipefail
if (($# < 2)); then
  echo "usage: $0 FOLDER NAME [ADDRESS...]" >&2
  exit 2
fi
folder=$1 name=$2
shift 2
umask 077
mkdir -p "$folder"
cd "$folder"
new_key=(-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes)

if [[ ! -e authority.pem ]]; then
  openssl req -x509 "${new_key[@]}" -keyout authority.key -out authority.pem -days 3650 -subj "/CN=ringmail authority"
fi
names=DNS:$name
for address in "$@"; do
  if [[ $address =~ ^[0-9.]+$|: ]]; then names+=,IP:$address; else names+=,DNS:$address; fi
done
openssl req "${new_key[@]}" -keyout "$name.key" -subj "/CN=$name" |
  openssl x509 -req -CA authority.pem -CAkey authority.key -CAcreateserial -out "$name.pem" -days 825 \
    -extfile <(printf 'subjectAltName=%s\nextendedKeyUsage=serverAuth,clientAuth\n' "$names")

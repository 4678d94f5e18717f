#!/bin/sh
# Make a certificate authority, and a certificate with its key for each role, valid for a year.
# Usage: sh docker/make-certificates.sh [FOLDER]      (default: certs)
set -eu

folder=${1:-certs}
if [ -e "$folder" ]; then
    echo "$folder exists, and a running cluster may depend on it. Remove it to start anew." >&2
    exit 2
fi
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

new_key() {
    openssl ecparam -name prime256v1 -genkey -noout -out "$work/$1.key"
    openssl req -new -key "$work/$1.key" -subj "/CN=dstack-$1" -out "$work/$1.csr"
}
sign() {
    name=$1
    shift
    openssl x509 -req -sha256 -days 365 -in "$work/$name.csr" -out "$work/$name.crt" \
        -extfile "$work/extensions" -extensions "$@"
}
cat > "$work/extensions" <<END
[authority]
basicConstraints = critical, CA:TRUE
keyUsage = critical, keyCertSign
subjectKeyIdentifier = hash
[member]
basicConstraints = critical, CA:FALSE
keyUsage = critical, digitalSignature
subjectKeyIdentifier = hash
authorityKeyIdentifier = keyid
END

# The authority's key is not kept, so nobody can sign a further certificate.
mkdir "$work/out"
new_key ca
sign ca authority -signkey "$work/ca.key"
cp "$work/ca.crt" "$work/out/ca.pem"
for role in scheduler worker client; do
    new_key $role
    sign $role member -CA "$work/ca.crt" -CAkey "$work/ca.key" -CAcreateserial
    cat "$work/$role.crt" "$work/$role.key" > "$work/out/$role.pem"
done

# The folder keeps other users out. The files must be readable by a container's own user.
chmod 644 "$work"/out/*
chmod 700 "$work/out"
mv "$work/out" "$folder"
echo "Wrote ca.pem, scheduler.pem, worker.pem and client.pem to $folder."

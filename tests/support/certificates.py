"""Certificates for tests of whom a client trusts."""

import subprocess

from tests.support.programs import find_program


def self_signed(folder, name, subject):
    """The path of one that is its own CA, with its key in the same file."""
    command = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2"
    command += f" -subj /CN={name} -addext subjectAltName={subject} -keyout key -out cert"
    words = [find_program("openssl"), *command.split()]
    subprocess.run(words, cwd=folder, check=True, capture_output=True)
    path = folder / f"{name}.pem"
    path.write_text((folder / "key").read_text() + (folder / "cert").read_text())
    return str(path)

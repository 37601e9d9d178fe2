"""Finds the other programs that some tests need."""

import os
import shutil
import subprocess

import pytest


def require_program(program, *extra_directories):
    """Return the program's path. Without it the test is skipped, or fails in CI."""
    path = shutil.which(program, path=os.pathsep.join([os.environ["PATH"], *extra_directories]))
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")
    return path


def create_self_signed_certificate(directory):
    """Return the paths of a certificate for 127.0.0.1 and of its key."""
    certificate, key = directory / "certificate.pem", directory / "key.pem"
    command = "req -x509 -newkey rsa:2048 -nodes -subj /CN=x -addext subjectAltName=IP:127.0.0.1"
    files = "-keyout", key, "-out", certificate
    subprocess.run(
        [require_program("openssl"), *command.split(), *files], check=True, capture_output=True
    )
    return certificate, key

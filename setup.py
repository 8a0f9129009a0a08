"""Build hw5lib from the metadata in settings.ini."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import find_packages, setup

parser = ConfigParser()
parser.read("settings.ini", encoding="utf-8")
config = parser["DEFAULT"]

setup(
    version=config["version"],
    description=config["description"],
    keywords=config["keywords"].split(),
    license_expression=config["license"],
    project_urls={"Repository": config["git_url"]} if config["git_url"] else {},
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    packages=find_packages(include=["hw5lib", "hw5lib.*"]),
    python_requires=">=" + config["min_python"],
    install_requires=config["requirements"].split(),
    extras_require={
        key.removesuffix("_requirements"): value.split()
        for key, value in config.items()
        if key.endswith("_requirements")
    },
    entry_points={"console_scripts": config["console_scripts"].split(), "nbdev": ["hw5lib=hw5lib._modidx:d"]},
)

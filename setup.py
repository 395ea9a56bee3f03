import re
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
VERSION = re.search(r'__version__ = "(.+)"', (HERE / "fedexec/_version.py").read_text())[1]

# The build packs TFF and tensorflow-privacy (see bundling/), so what they import is listed here.
TFF_REQUIREMENTS = [
    "absl-py>=1.2",
    "attrs>=23.1",
    "cachetools>=5.3",
    "dm-tree>=0.1.9",
    "dp-accounting>=0.6,<0.7",  # 0.7 pins a typing-extensions that fails on Python 3.13.
    "googleapis-common-protos>=1.73.1",
    "packaging>=22",
    "portpicker>=1.6",
    "tensorflow-model-optimization>=0.8.1",
    "tensorflow-probability>=0.25",
    "tqdm>=4.64",
    "typing-extensions>=4.12",
]

setup(
    name="fedexec",
    version=VERSION,
    description="Runs TensorFlow Federated programs on remote workers that keep their own data",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.11,<3.14",
    packages=find_packages(include=["fedexec", "fedexec.*"]),
    package_data={"": ["py.typed", "*.txt", "*.proto", "*.pyi", "templates/*"]},
    install_requires=[
        "cryptography>=45",
        "flask>=3.1.1",  # 3.1 checks the Host header.
        "grpcio>=1.62,<2",
        "grpcio-health-checking>=1.62",
        "h5py>=3.11",
        "jinja2>=3.1.6",
        "numpy>=2,<2.6",  # TensorFlow 2.21 cannot be imported beside 2.6.
        "pandas>=2.2.2",
        "patsy>=1.0.1",
        "pillow>=10.1",
        "platformdirs>=4",
        "prometheus-client>=0.20",
        "protobuf>=7.35.1",  # The version of the protoc that wrote protocol_pb2.py.
        "psutil>=5.9",
        "pyarrow>=21",
        "pydantic>=2.10,<3",  # Before that, a NumPy string matches no Literal.
        "pyopenssl>=25.1",
        "scikit-learn>=1.5,<2",
        "scipy>=1.13",
        "tabulate>=0.9",
        "tensorflow==2.21.*",
        "tf-keras==2.21.*",  # Keras 2. TensorFlow itself brings Keras 3.
        "threadpoolctl>=3.5",
        "waitress>=3.0.1",
        "websockets>=17.2,<18",  # Before that, a proxy's login is not unquoted.
        *TFF_REQUIREMENTS,
    ],
    extras_require={
        "excel": ["python-calamine>=0.4"],
        "imaging": ["nibabel>=5.3", "pydicom>=3.0.1,<4"],
        "notebook": ["ipykernel>=6", "matplotlib>=3.9"],
        "ray": ["ray>=2.52"],  # Before that, Ray takes no token.
        "readstat": ["pyreadstat>=1.2.7"],
        "sql": ["psycopg[binary]>=3.2", "pymysql>=1.1.1", "sqlalchemy>=2.0.36"],
    },
    entry_points={"console_scripts": ["fedexec = fedexec.cli.main:main"]},
)

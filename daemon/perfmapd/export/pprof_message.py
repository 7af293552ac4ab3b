"""The class of perftools.profiles.Profile.

pprof.binpb is pprof's own profile.proto, as protoc compiles it: see scripts/pprof-descriptor. That
file is Google's, under Apache-2.0. No package on PyPI that pprof's makers keep has it alone.
"""

from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory


def _profile_class() -> Any:
    compiled = Path(__file__).with_name("pprof.binpb").read_bytes()
    pool = descriptor_pool.DescriptorPool()  # a program may have its own copy in the default one
    pool.Add(descriptor_pb2.FileDescriptorSet.FromString(compiled).file[0])
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("perftools.profiles.Profile"))


PprofProfile = _profile_class()

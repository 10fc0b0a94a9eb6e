"""The files that the library writes: safetensors with nested state and a checksum."""

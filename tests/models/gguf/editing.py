"""Changes GGUF files with the gguf package."""

from gguf import GGUFReader, GGUFValueType, GGUFWriter


def write(file, metadata, tensors=None):
    """A tensor is (data, type). A value of None is left out."""
    writer = GGUFWriter(file, metadata.get("general.architecture", "none"))
    for key, value in metadata.items():
        if value is not None and key != "general.architecture":
            writer.add_key_value(key, value, GGUFValueType.get_type(value))
    for name, tensor in (tensors or {}).items():
        if tensor is not None:
            writer.add_tensor(name, tensor[0], raw_dtype=tensor[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


def metadata_of(reader):
    return {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}


def edited(source, file, metadata=None, tensors=None):
    reader = GGUFReader(source)
    stored = {tensor.name: (tensor.data.copy(), tensor.tensor_type) for tensor in reader.tensors}
    return write(file, metadata_of(reader) | (metadata or {}), stored | (tensors or {}))

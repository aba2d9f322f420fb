from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class TransferRequest(_message.Message):
    __slots__ = ("fingerprint", "tokens", "first_block", "cache_salt", "priority")
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    FIRST_BLOCK_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    fingerprint: str
    tokens: _containers.RepeatedScalarFieldContainer[int]
    first_block: int
    cache_salt: str
    priority: int
    def __init__(self, fingerprint: _Optional[str] = ..., tokens: _Optional[_Iterable[int]] = ..., first_block: _Optional[int] = ..., cache_salt: _Optional[str] = ..., priority: _Optional[int] = ...) -> None: ...

class TransferResponse(_message.Message):
    __slots__ = ("frame", "ready_ms")
    FRAME_FIELD_NUMBER: _ClassVar[int]
    READY_MS_FIELD_NUMBER: _ClassVar[int]
    frame: KvFrame
    ready_ms: float
    def __init__(self, frame: _Optional[_Union[KvFrame, _Mapping]] = ..., ready_ms: _Optional[float] = ...) -> None: ...

class KvFrame(_message.Message):
    __slots__ = ("fingerprint", "blocks", "layers", "heads", "payload", "checksum")
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    HEADS_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    fingerprint: str
    blocks: Range
    layers: Range
    heads: Range
    payload: bytes
    checksum: int
    def __init__(self, fingerprint: _Optional[str] = ..., blocks: _Optional[_Union[Range, _Mapping]] = ..., layers: _Optional[_Union[Range, _Mapping]] = ..., heads: _Optional[_Union[Range, _Mapping]] = ..., payload: _Optional[bytes] = ..., checksum: _Optional[int] = ...) -> None: ...

class Range(_message.Message):
    __slots__ = ("start", "end")
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    start: int
    end: int
    def __init__(self, start: _Optional[int] = ..., end: _Optional[int] = ...) -> None: ...

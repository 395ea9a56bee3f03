from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Message(_message.Message):
    __slots__ = ("id", "hello", "batch", "result", "error", "missing", "catalogue", "cancel", "release", "schema", "budget", "proposal", "decision", "waiting_bytes", "fetch", "reads_shared", "distress", "catalogue_version", "dated", "hold_over", "shared")
    class DatedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bool
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bool] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    HELLO_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    MISSING_FIELD_NUMBER: _ClassVar[int]
    CATALOGUE_FIELD_NUMBER: _ClassVar[int]
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    BUDGET_FIELD_NUMBER: _ClassVar[int]
    PROPOSAL_FIELD_NUMBER: _ClassVar[int]
    DECISION_FIELD_NUMBER: _ClassVar[int]
    WAITING_BYTES_FIELD_NUMBER: _ClassVar[int]
    FETCH_FIELD_NUMBER: _ClassVar[int]
    READS_SHARED_FIELD_NUMBER: _ClassVar[int]
    DISTRESS_FIELD_NUMBER: _ClassVar[int]
    CATALOGUE_VERSION_FIELD_NUMBER: _ClassVar[int]
    DATED_FIELD_NUMBER: _ClassVar[int]
    HOLD_OVER_FIELD_NUMBER: _ClassVar[int]
    SHARED_FIELD_NUMBER: _ClassVar[int]
    id: int
    hello: Hello
    batch: Batch
    result: Value
    error: Error
    missing: bool
    catalogue: Catalogue
    cancel: bool
    release: int
    schema: Schema
    budget: Budget
    proposal: Proposal
    decision: Decision
    waiting_bytes: int
    fetch: bool
    reads_shared: bool
    distress: str
    catalogue_version: str
    dated: _containers.ScalarMap[str, bool]
    hold_over: int
    shared: SharedBlobs
    def __init__(self, id: _Optional[int] = ..., hello: _Optional[_Union[Hello, _Mapping]] = ..., batch: _Optional[_Union[Batch, _Mapping]] = ..., result: _Optional[_Union[Value, _Mapping]] = ..., error: _Optional[_Union[Error, _Mapping]] = ..., missing: _Optional[bool] = ..., catalogue: _Optional[_Union[Catalogue, _Mapping]] = ..., cancel: _Optional[bool] = ..., release: _Optional[int] = ..., schema: _Optional[_Union[Schema, _Mapping]] = ..., budget: _Optional[_Union[Budget, _Mapping]] = ..., proposal: _Optional[_Union[Proposal, _Mapping]] = ..., decision: _Optional[_Union[Decision, _Mapping]] = ..., waiting_bytes: _Optional[int] = ..., fetch: _Optional[bool] = ..., reads_shared: _Optional[bool] = ..., distress: _Optional[str] = ..., catalogue_version: _Optional[str] = ..., dated: _Optional[_Mapping[str, bool]] = ..., hold_over: _Optional[int] = ..., shared: _Optional[_Union[SharedBlobs, _Mapping]] = ...) -> None: ...

class SharedBlobs(_message.Message):
    __slots__ = ("process", "file", "name", "receipt", "sizes")
    PROCESS_FIELD_NUMBER: _ClassVar[int]
    FILE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    RECEIPT_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    process: int
    file: int
    name: str
    receipt: int
    sizes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, process: _Optional[int] = ..., file: _Optional[int] = ..., name: _Optional[str] = ..., receipt: _Optional[int] = ..., sizes: _Optional[_Iterable[int]] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("protocol", "version", "heartbeat_seconds", "chunk_bytes", "name", "instance", "has_data", "shared", "tensorflow_version", "clients", "running_calls", "waiting_calls", "dataset_bytes", "shares_schema", "keeps_proposals", "array_bytes", "probe")
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    CHUNK_BYTES_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    INSTANCE_FIELD_NUMBER: _ClassVar[int]
    HAS_DATA_FIELD_NUMBER: _ClassVar[int]
    SHARED_FIELD_NUMBER: _ClassVar[int]
    TENSORFLOW_VERSION_FIELD_NUMBER: _ClassVar[int]
    CLIENTS_FIELD_NUMBER: _ClassVar[int]
    RUNNING_CALLS_FIELD_NUMBER: _ClassVar[int]
    WAITING_CALLS_FIELD_NUMBER: _ClassVar[int]
    DATASET_BYTES_FIELD_NUMBER: _ClassVar[int]
    SHARES_SCHEMA_FIELD_NUMBER: _ClassVar[int]
    KEEPS_PROPOSALS_FIELD_NUMBER: _ClassVar[int]
    ARRAY_BYTES_FIELD_NUMBER: _ClassVar[int]
    PROBE_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    version: str
    heartbeat_seconds: float
    chunk_bytes: int
    name: str
    instance: str
    has_data: bool
    shared: bool
    tensorflow_version: str
    clients: int
    running_calls: int
    waiting_calls: int
    dataset_bytes: int
    shares_schema: bool
    keeps_proposals: bool
    array_bytes: int
    probe: SharedBlobs
    def __init__(self, protocol: _Optional[int] = ..., version: _Optional[str] = ..., heartbeat_seconds: _Optional[float] = ..., chunk_bytes: _Optional[int] = ..., name: _Optional[str] = ..., instance: _Optional[str] = ..., has_data: _Optional[bool] = ..., shared: _Optional[bool] = ..., tensorflow_version: _Optional[str] = ..., clients: _Optional[int] = ..., running_calls: _Optional[int] = ..., waiting_calls: _Optional[int] = ..., dataset_bytes: _Optional[int] = ..., shares_schema: _Optional[bool] = ..., keeps_proposals: _Optional[bool] = ..., array_bytes: _Optional[int] = ..., probe: _Optional[_Union[SharedBlobs, _Mapping]] = ...) -> None: ...

class Catalogue(_message.Message):
    __slots__ = ("version", "client_ids", "sizes")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    CLIENT_IDS_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    version: str
    client_ids: _containers.RepeatedScalarFieldContainer[str]
    sizes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, version: _Optional[str] = ..., client_ids: _Optional[_Iterable[str]] = ..., sizes: _Optional[_Iterable[int]] = ...) -> None: ...

class Schema(_message.Message):
    __slots__ = ("columns",)
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    columns: _containers.RepeatedCompositeFieldContainer[SchemaColumn]
    def __init__(self, columns: _Optional[_Iterable[_Union[SchemaColumn, _Mapping]]] = ...) -> None: ...

class SchemaColumn(_message.Message):
    __slots__ = ("name", "type", "unit", "levels", "table")
    NAME_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    UNIT_FIELD_NUMBER: _ClassVar[int]
    LEVELS_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    name: str
    type: str
    unit: str
    levels: _containers.RepeatedScalarFieldContainer[str]
    table: str
    def __init__(self, name: _Optional[str] = ..., type: _Optional[str] = ..., unit: _Optional[str] = ..., levels: _Optional[_Iterable[str]] = ..., table: _Optional[str] = ...) -> None: ...

class Proposal(_message.Message):
    __slots__ = ("title", "purpose", "calls", "cohorts")
    TITLE_FIELD_NUMBER: _ClassVar[int]
    PURPOSE_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    COHORTS_FIELD_NUMBER: _ClassVar[int]
    title: str
    purpose: str
    calls: _containers.RepeatedCompositeFieldContainer[ProposedCall]
    cohorts: _containers.RepeatedCompositeFieldContainer[ProposedCohort]
    def __init__(self, title: _Optional[str] = ..., purpose: _Optional[str] = ..., calls: _Optional[_Iterable[_Union[ProposedCall, _Mapping]]] = ..., cohorts: _Optional[_Iterable[_Union[ProposedCohort, _Mapping]]] = ...) -> None: ...

class ProposedCohort(_message.Message):
    __slots__ = ("name", "scope")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SCOPE_FIELD_NUMBER: _ClassVar[int]
    name: str
    scope: str
    def __init__(self, name: _Optional[str] = ..., scope: _Optional[str] = ...) -> None: ...

class ProposedCall(_message.Message):
    __slots__ = ("name", "stages")
    NAME_FIELD_NUMBER: _ClassVar[int]
    STAGES_FIELD_NUMBER: _ClassVar[int]
    name: str
    stages: _containers.RepeatedCompositeFieldContainer[Batch]
    def __init__(self, name: _Optional[str] = ..., stages: _Optional[_Iterable[_Union[Batch, _Mapping]]] = ...) -> None: ...

class Decision(_message.Message):
    __slots__ = ("id", "status", "note", "fingerprints")
    ID_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    NOTE_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINTS_FIELD_NUMBER: _ClassVar[int]
    id: str
    status: str
    note: str
    fingerprints: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, id: _Optional[str] = ..., status: _Optional[str] = ..., note: _Optional[str] = ..., fingerprints: _Optional[_Iterable[str]] = ...) -> None: ...

class Budget(_message.Message):
    __slots__ = ("epsilon", "delta", "spent")
    EPSILON_FIELD_NUMBER: _ClassVar[int]
    DELTA_FIELD_NUMBER: _ClassVar[int]
    SPENT_FIELD_NUMBER: _ClassVar[int]
    epsilon: float
    delta: float
    spent: float
    def __init__(self, epsilon: _Optional[float] = ..., delta: _Optional[float] = ..., spent: _Optional[float] = ...) -> None: ...

class Batch(_message.Message):
    __slots__ = ("executor", "clients", "operations", "dispose", "compute", "one_call")
    EXECUTOR_FIELD_NUMBER: _ClassVar[int]
    CLIENTS_FIELD_NUMBER: _ClassVar[int]
    OPERATIONS_FIELD_NUMBER: _ClassVar[int]
    DISPOSE_FIELD_NUMBER: _ClassVar[int]
    COMPUTE_FIELD_NUMBER: _ClassVar[int]
    ONE_CALL_FIELD_NUMBER: _ClassVar[int]
    executor: int
    clients: int
    operations: _containers.RepeatedCompositeFieldContainer[Operation]
    dispose: _containers.RepeatedScalarFieldContainer[str]
    compute: str
    one_call: bool
    def __init__(self, executor: _Optional[int] = ..., clients: _Optional[int] = ..., operations: _Optional[_Iterable[_Union[Operation, _Mapping]]] = ..., dispose: _Optional[_Iterable[str]] = ..., compute: _Optional[str] = ..., one_call: _Optional[bool] = ...) -> None: ...

class Operation(_message.Message):
    __slots__ = ("name", "value", "call", "struct", "selection")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    CALL_FIELD_NUMBER: _ClassVar[int]
    STRUCT_FIELD_NUMBER: _ClassVar[int]
    SELECTION_FIELD_NUMBER: _ClassVar[int]
    name: str
    value: Value
    call: References
    struct: References
    selection: References
    def __init__(self, name: _Optional[str] = ..., value: _Optional[_Union[Value, _Mapping]] = ..., call: _Optional[_Union[References, _Mapping]] = ..., struct: _Optional[_Union[References, _Mapping]] = ..., selection: _Optional[_Union[References, _Mapping]] = ...) -> None: ...

class References(_message.Message):
    __slots__ = ("values", "names", "index")
    VALUES_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    values: _containers.RepeatedScalarFieldContainer[str]
    names: _containers.RepeatedScalarFieldContainer[str]
    index: int
    def __init__(self, values: _Optional[_Iterable[str]] = ..., names: _Optional[_Iterable[str]] = ..., index: _Optional[int] = ...) -> None: ...

class Value(_message.Message):
    __slots__ = ("type", "leaves")
    TYPE_FIELD_NUMBER: _ClassVar[int]
    LEAVES_FIELD_NUMBER: _ClassVar[int]
    type: bytes
    leaves: _containers.RepeatedCompositeFieldContainer[Leaf]
    def __init__(self, type: _Optional[bytes] = ..., leaves: _Optional[_Iterable[_Union[Leaf, _Mapping]]] = ...) -> None: ...

class Leaf(_message.Message):
    __slots__ = ("shape", "inline", "blob", "digest", "dataset")
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    INLINE_FIELD_NUMBER: _ClassVar[int]
    BLOB_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    DATASET_FIELD_NUMBER: _ClassVar[int]
    shape: _containers.RepeatedScalarFieldContainer[int]
    inline: bytes
    blob: int
    digest: bytes
    dataset: int
    def __init__(self, shape: _Optional[_Iterable[int]] = ..., inline: _Optional[bytes] = ..., blob: _Optional[int] = ..., digest: _Optional[bytes] = ..., dataset: _Optional[int] = ...) -> None: ...

class Error(_message.Message):
    __slots__ = ("kind", "message", "client_id", "position", "rule")
    KIND_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    CLIENT_ID_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    RULE_FIELD_NUMBER: _ClassVar[int]
    kind: str
    message: str
    client_id: str
    position: int
    rule: str
    def __init__(self, kind: _Optional[str] = ..., message: _Optional[str] = ..., client_id: _Optional[str] = ..., position: _Optional[int] = ..., rule: _Optional[str] = ...) -> None: ...

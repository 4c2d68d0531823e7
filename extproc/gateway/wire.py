"""The ext-proc message classes, built on protobuf's C implementation from the schema in envoy-data-plane.

That package ships Envoy's messages as betterproto2 dataclasses. Their codec is pure Python, and costs four times as
much as all the rest of a gRPC exchange. The package has no protobuf descriptors, so this module rebuilds them from the
dataclasses when it is imported, and has protobuf make classes from those.

The result is the same on the wire, but differs from code that protoc generates in two ways: enum fields are plain
integers, and `Struct` has none of its dict helpers.
"""

from typing import TYPE_CHECKING, Any

from envoy_data_plane.envoy.service.ext_proc import v3 as schema
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

SERVICE = "envoy.service.ext_proc.v3.ExternalProcessor"

_Field = descriptor_pb2.FieldDescriptorProto


class _FileBuilder:
    """Translates betterproto2 dataclasses into the descriptor of one .proto file.

    In its methods, `message` is the descriptor being filled in, and `meta` is betterproto2's description of a field.
    """

    def __init__(self) -> None:
        self.file = descriptor_pb2.FileDescriptorProto(name="ext_proc.proto", package="wire", syntax="proto3")
        self._type_names: dict[type, str] = {}

    def add_message(self, cls: Any) -> str:
        """Add this message and all that it refers to, and return its fully qualified name."""
        if cls in self._type_names:
            return self._type_names[cls]
        # The number keeps apart messages that have the same name in different Envoy packages.
        message = self.file.message_type.add(name=f"{cls.__name__}{len(self._type_names)}")
        type_name = f".wire.{message.name}"
        # The name is recorded before the fields are added, because a message such as `Struct` can contain itself.
        self._type_names[cls] = type_name

        layout = cls._betterproto
        oneofs = list(dict.fromkeys(meta.group for meta in layout.meta_by_field_name.values() if meta.group))
        for oneof in oneofs:
            message.oneof_decl.add(name=oneof)

        # Protobuf requires the fields of a oneof to be declared next to each other.
        fields = sorted(layout.meta_by_field_name.items(), key=lambda item: item[1].group or "")
        for name, meta in fields:
            if meta.proto_type == "map":
                self._add_map_field(message, name, meta, layout.cls_by_field.get(f"{name}.value"))
                continue
            # betterproto2 presents wrappers such as `BoolValue` as plain values. `unwrap` gives the wrapper's class.
            field_cls = meta.unwrap() if meta.unwrap else layout.cls_by_field[name]
            field = self._add_field(message, name, meta, field_cls)
            if meta.group:
                field.oneof_index = oneofs.index(meta.group)
        return type_name

    def _add_field(self, message: Any, name: str, meta: Any, cls: Any) -> Any:
        proto_type = "int32" if meta.proto_type == "enum" else meta.proto_type
        field = message.field.add(name=name, number=meta.number)
        field.type = _Field.Type.Value(f"TYPE_{proto_type.upper()}")
        field.label = _Field.LABEL_REPEATED if meta.repeated else _Field.LABEL_OPTIONAL
        if proto_type == "message":
            field.type_name = self.add_message(cls)
        return field

    def _add_map_field(self, message: Any, name: str, meta: Any, value_cls: Any) -> None:
        """Protobuf describes a map as a repeated field of a nested message, which has a key and a value."""
        key_meta, value_meta = meta.map_meta
        entry = message.nested_type.add(name=name.title().replace("_", "") + "Entry")
        entry.options.map_entry = True
        self._add_field(entry, "key", key_meta, None)
        self._add_field(entry, "value", value_meta, value_cls)

        field = message.field.add(name=name, number=meta.number)
        field.type = _Field.TYPE_MESSAGE
        field.label = _Field.LABEL_REPEATED
        field.type_name = f".wire.{message.name}.{entry.name}"


def _build_classes(*dataclasses: type) -> list[Any]:
    builder = _FileBuilder()
    type_names = [builder.add_message(cls) for cls in dataclasses]
    pool = descriptor_pool.DescriptorPool()
    pool.Add(builder.file)
    descriptors = [pool.FindMessageTypeByName(name.removeprefix(".")) for name in type_names]
    return [message_factory.GetMessageClass(descriptor) for descriptor in descriptors]


if TYPE_CHECKING:
    # A type checker cannot see classes that are built at run time. These stand-ins let it tell the two messages from
    # other types. Their fields are not checked.
    from google.protobuf.message import Message

    class ProcessingRequest(Message):
        def __getattr__(self, name: str) -> Any: ...

    class ProcessingResponse(Message):
        def __getattr__(self, name: str) -> Any: ...

else:
    ProcessingRequest, ProcessingResponse = _build_classes(schema.ProcessingRequest, schema.ProcessingResponse)

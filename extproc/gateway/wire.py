"""The ext-proc messages on protobuf's C implementation, with the schema taken from envoy-data-plane.

That package's own codec is pure Python and costs four times the whole gRPC exchange. It ships no descriptors, so they
are rebuilt here from its dataclasses. Enums become integers, and `Struct` has none of its dict helpers.
"""

from typing import Any

from envoy_data_plane.envoy.service.ext_proc import v3 as schema
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

SERVICE = "envoy.service.ext_proc.v3.ExternalProcessor"

_Field = descriptor_pb2.FieldDescriptorProto


class _Schema:
    def __init__(self) -> None:
        self.file = descriptor_pb2.FileDescriptorProto(name="ext_proc.proto", package="wire", syntax="proto3")
        self._names: dict[type, str] = {}

    def add(self, cls: Any) -> str:
        if cls in self._names:
            return self._names[cls]
        message = self.file.message_type.add(name=f"{cls.__name__}{len(self._names)}")
        full_name = self._names[cls] = f".wire.{message.name}"
        layout = cls._betterproto
        groups = list(dict.fromkeys(meta.group for meta in layout.meta_by_field_name.values() if meta.group))
        for group in groups:
            message.oneof_decl.add(name=group)
        # Protobuf wants the fields of a oneof declared together.
        for name, meta in sorted(layout.meta_by_field_name.items(), key=lambda item: item[1].group or ""):
            if meta.proto_type == "map":
                entry = message.nested_type.add(name=name.title().replace("_", "") + "Entry")
                entry.options.map_entry = True
                self._field(entry, "key", meta.map_meta[0], None)
                self._field(entry, "value", meta.map_meta[1], layout.cls_by_field.get(f"{name}.value"))
                field = message.field.add(name=name, number=meta.number, type=_Field.TYPE_MESSAGE)
                field.label, field.type_name = _Field.LABEL_REPEATED, f"{full_name}.{entry.name}"
            else:
                field = self._field(message, name, meta, meta.unwrap() if meta.unwrap else layout.cls_by_field[name])
                if meta.group:
                    field.oneof_index = groups.index(meta.group)
        return full_name

    def _field(self, message: Any, name: str, meta: Any, cls: Any) -> Any:
        kind = "int32" if meta.proto_type == "enum" else meta.proto_type
        field = message.field.add(name=name, number=meta.number, type=_Field.Type.Value(f"TYPE_{kind.upper()}"))
        field.label = _Field.LABEL_REPEATED if meta.repeated else _Field.LABEL_OPTIONAL
        if kind == "message":
            field.type_name = self.add(cls)
        return field


def _compile(*classes: type) -> list[Any]:
    built = _Schema()
    names = [built.add(cls) for cls in classes]
    pool = descriptor_pool.DescriptorPool()
    pool.Add(built.file)
    return [message_factory.GetMessageClass(pool.FindMessageTypeByName(name[1:])) for name in names]


ProcessingRequest, ProcessingResponse = _compile(schema.ProcessingRequest, schema.ProcessingResponse)

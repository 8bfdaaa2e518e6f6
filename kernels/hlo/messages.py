"""The parts of XLA's and jax-triton's protocol buffers that we use. All other fields pass through unread."""

import zlib
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# Each field is its name, its number and its type, with a star if it repeats.
_MESSAGES = {
    "Layout": "minor_to_major 1 int64*, memory_space 8 int64",
    "Shape": "element_type 2 int32, dimensions 3 int64*, tuple_shapes 4 Shape*, layout 5 Layout, dynamic 6 bool*",
    "Literal": "shape 1 Shape, pred 2 bool*, u8 3 bytes, s32 4 int32*, s64 5 int64*, u32 6 uint32*, "
    "u64 7 uint64*, f32 8 float*, f64 9 double*, f16 11 bytes, bf16 13 bytes, s8 15 bytes, u16 16 bytes, s16 17 bytes",
    "Metadata": "op_name 2 string, stack_frame_id 15 int32, scheduling_name 16 string",
    "Attribute": "key 1 string, value 2 bytes",
    "Attributes": "entries 1 Attribute*",
    "Slice": "start 1 int64, limit 2 int64, stride 3 int64",
    "Pad": "low 1 int64, high 2 int64, interior 3 int64",
    "Padding": "dimensions 1 Pad*",
    "Alias": "output_index 1 int64*, operand 2 int64, operand_index 3 int64*",
    "Aliases": "entries 1 Alias*",
    "Extent": "stride 2 int64, low 3 int64, high 4 int64, dilation 5 int64, base_dilation 6 int64, is_reversed 7 bool",
    "Window": "dimensions 1 Extent*",
    "Convolution": "kernel_input 3 int64, kernel_output 4 int64, kernel_spatial 6 int64*, input_batch 7 int64, "
    "input_feature 8 int64, output_batch 9 int64, output_feature 10 int64, input_spatial 11 int64*, "
    "output_spatial 12 int64*",
    "Dot": "contracted 1 int64*, right_contracted 2 int64*, batch 3 int64*",
    "RaggedDot": "dot 1 Dot",
    "Precision": "of_operands 1 int32*, algorithm 2 int32",
    "Payload": "value 1 bytes, id 2 int64",
    "Instruction": "name 1 string, opcode 2 string, shape 3 Shape, metadata 7 Metadata, literal 8 Literal, "
    "parameter_number 9 int64, fusion_kind 11 string, tuple_index 13 int64, dimensions 14 int64*, slices 17 Slice*, "
    "exponent_bits 18 int32, mantissa_bits 19 int32, padding 21 Padding, channel_id 26 int64, target 28 string, "
    "id 35 int64, operand_ids 36 int64*, control_ids 37 int64*, called_ids 38 int64*, backend_config 43 bytes, "
    "constrain_layout 56 bool, operand_layouts 57 Shape*, direction 63 string, has_side_effect 65 bool, "
    "attributes 68 Attributes, use_global_device_ids 71 bool, comparison_type 72 string, aliases 74 Alias*, "
    "payload 99 Payload, comparison_order 102 string, window 15 Window, convolution 16 Convolution, dot 30 Dot, "
    "feature_groups 50 int64, precision 51 Precision, ragged_dot 90 RaggedDot",
    "Signature": "parameters 1 Shape*, result 2 Shape, parameter_names 3 string*",
    "Computation": "name 1 string, instructions 2 Instruction*, signature 4 Signature, id 5 int64, root_id 6 int64, "
    "is_fusion 7 bool, execution_thread 8 string",
    "Sequence": "ids 1 int64*",
    "Sequenced": "computation_id 1 int64, sequence 2 Sequence",
    "Schedule": "entries 1 Sequenced*",
    "Location": "file_id 1 int32, line 3 int32",
    "StackFrame": "location_id 1 int32, parent_id 2 int32",
    "Stacks": "files 1 string*, locations 3 Location*, frames 4 StackFrame*",
    "Module": "name 1 string, computations 3 Computation*, signature 4 Signature, entry_id 6 int64, "
    "schedule 7 Schedule, aliases 8 Aliases, stacks 17 Stacks, attributes 19 Attributes, payloads 22 bytes*",
    "Cost": "name 1 string, cost_us 2 double",
    "Profile": "costs 1 Cost*",
    "TritonKernel": "shared_bytes 3 uint32, ptx 4 string",
    "TritonCall": "kernel 1 TritonKernel",
    "TritonPayload": "call 1 TritonCall, note 3 bytes",
}


def _classes() -> dict[str, Any]:
    """In a pool of their own, so that they can't clash with TensorFlow's copy."""
    file, kinds = descriptor_pb2.FileDescriptorProto(name="fusednorm.proto"), descriptor_pb2.FieldDescriptorProto
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field, number, kind in map(str.split, fields.split(",")):
            kind, repeats, _ = kind.partition("*")
            label = kinds.LABEL_REPEATED if repeats else kinds.LABEL_OPTIONAL
            of_type = {"type_name": kind} if kind in _MESSAGES else {"type": getattr(kinds, f"TYPE_{kind.upper()}")}
            message.field.add(name=field, number=int(number), label=label, **of_type)
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())


_CLASSES = _classes()
Module, Computation, Instruction, Shape, Profile, TritonPayload = (
    _CLASSES[name] for name in ("Module", "Computation", "Instruction", "Shape", "Profile", "TritonPayload")
)


def copy_of(message: Any) -> Any:
    return type(message).FromString(message.SerializeToString())


def triton_payload(compressed: bytes) -> Any:
    return TritonPayload.FromString(zlib.decompress(compressed))


def attribute(message: Any, key: str) -> str | None:
    """One of a module's or an instruction's frontend attributes."""
    return next((entry.value.decode() for entry in message.attributes.entries if entry.key == key), None)


def annotate(message: Any, key: str, text: str) -> None:
    message.attributes.entries.add(key=key, value=text.encode())

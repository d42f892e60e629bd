//! The parts of the PJRT C API (`pjrt_c_api.h`) that markstep calls.

use std::ffi::{c_char, c_int, c_void};

use crate::types::DType;

/// A pointer to one of the plugin's opaque objects.
pub type Handle = *mut c_void;

/// Makes a `PJRT_Error` from a code and a message.
pub type CallbackError = unsafe extern "C" fn(c_int, *const u8, usize) -> Handle;

/// The start of `PJRT_Api`. Function pointers follow, up to `struct_size`.
#[repr(C)]
pub struct ApiHeader {
    pub struct_size: usize,
    pub extension_start: Handle,
    pub version: Struct<Version, 0>,
}

/// `PJRT_Extension_Base`.
#[repr(C)]
pub struct Extension {
    pub struct_size: usize,
    pub kind: c_int,
    pub next: *const Extension,
}

#[repr(C)]
pub struct Version {
    pub major: c_int,
    pub minor: c_int,
}

/// Every PJRT struct starts with its size and an extension pointer. A plugin rejects a struct smaller than
/// its own, and new fields are always appended with zero as their default, so a zeroed tail serves plugins
/// newer than these declarations.
#[repr(C)]
pub struct Struct<T, const SPARE: usize = 16> {
    struct_size: usize,
    extension_start: Handle,
    pub fields: T,
    spare: [usize; SPARE],
}

impl<T, const SPARE: usize> Struct<T, SPARE> {
    pub fn new(fields: T) -> Self {
        Struct {
            struct_size: size_of::<Self>(),
            extension_start: std::ptr::null_mut(),
            fields,
            spare: [0; SPARE],
        }
    }
}

impl Program {
    /// It points into `hlo`, which must outlive it.
    pub fn of_hlo(hlo: &[u8]) -> Program {
        let format = "hlo";
        Program {
            code: hlo.as_ptr(),
            code_size: hlo.len(),
            format: format.as_ptr(),
            format_size: format.len(),
        }
    }
}

/// The arguments of the function at position `SLOT` of the plugin's table.
pub trait Call {
    const SLOT: usize;
    const NAME: &str;
}

macro_rules! structs {
    ($($name:ident $c_name:literal $(at $slot:literal)? { $($field:ident: $ty:ty),* $(,)? })*) => {
        $(
            #[repr(C)]
            #[derive(Default)]
            #[cfg_attr(not(feature = "mpi"), allow(dead_code))]
            pub struct $name { $(pub $field: $ty),* }

            $(impl Call for $name {
                const SLOT: usize = $slot;
                const NAME: &str = $c_name;
            })?
        )*

        /// C assertions that hold if the declarations above agree with the header.
        #[cfg(test)]
        pub fn layout_assertions() -> Vec<String> {
            let mut assertions = Vec::new();
            $(
                let slots: &[usize] = &[$($slot)?];
                let c_struct = format!("{}{}", $c_name, if slots.is_empty() { "" } else { "_Args" });
                for slot in slots {
                    let offset = size_of::<ApiHeader>() + slot * size_of::<Handle>();
                    assertions.push(format!("offsetof(PJRT_Api, {}) == {offset}", $c_name));
                }
                assertions.push(format!("sizeof({c_struct}) <= {}", size_of::<Struct<$name, 0>>()));
                $(
                    let field = stringify!($field).trim_start_matches("r#");
                    let offset = std::mem::offset_of!(Struct<$name>, fields.$field);
                    assertions.push(format!("offsetof({c_struct}, {field}) == {offset}"));
                    assertions.push(format!("sizeof((({c_struct}*)0)->{field}) == {}", size_of::<$ty>()));
                )*
            )*
            assertions
        }
    };
}

structs! {
    ErrorDestroy "PJRT_Error_Destroy" at 0 { error: Handle }
    ErrorMessage "PJRT_Error_Message" at 1 { error: Handle, message: *const c_char, message_size: usize }
    ErrorGetCode "PJRT_Error_GetCode" at 2 { error: Handle, code: c_int }
    PluginInitialize "PJRT_Plugin_Initialize" at 3 {}
    EventDestroy "PJRT_Event_Destroy" at 5 { event: Handle }
    EventIsReady "PJRT_Event_IsReady" at 6 { event: Handle, is_ready: bool }
    EventAwait "PJRT_Event_Await" at 8 { event: Handle }
    EventOnReady "PJRT_Event_OnReady" at 9 {
        event: Handle, callback: Option<unsafe extern "C" fn(Handle, Handle)>, user_arg: Handle,
    }
    NamedValue "PJRT_NamedValue" {
        name: *const u8, name_size: usize, r#type: c_int, int64_value: i64, value_size: usize,
    }
    ClientCreate "PJRT_Client_Create" at 10 {
        create_options: *const Struct<NamedValue, 0>, num_options: usize,
        kv_get_callback: Handle, kv_get_user_arg: Handle, kv_put_callback: Handle, kv_put_user_arg: Handle,
        client: Handle, kv_try_get_callback: Handle, kv_try_get_user_arg: Handle,
    }
    KeyValueGet "PJRT_KeyValueGetCallback_Args" {
        key: *const u8, key_size: usize, timeout_in_ms: c_int, callback_error: *const CallbackError, user_arg: Handle,
        value: *const u8, value_size: usize, value_deleter_callback: Option<extern "C" fn(Handle)>,
    }
    KeyValueTryGet "PJRT_KeyValueTryGetCallback_Args" {
        key: *const u8, key_size: usize, callback_error: *const CallbackError, user_arg: Handle,
        value: *const u8, value_size: usize, value_deleter_callback: Option<extern "C" fn(Handle)>,
    }
    KeyValuePut "PJRT_KeyValuePutCallback_Args" {
        key: *const u8, key_size: usize, value: *const u8, value_size: usize,
        callback_error: *const CallbackError, user_arg: Handle,
    }
    ClientDestroy "PJRT_Client_Destroy" at 11 { client: Handle }
    ClientPlatformName "PJRT_Client_PlatformName" at 12 {
        client: Handle, platform_name: *const c_char, platform_name_size: usize,
    }
    ClientPlatformVersion "PJRT_Client_PlatformVersion" at 14 {
        client: Handle, platform_version: *const c_char, platform_version_size: usize,
    }
    ClientAddressableDevices "PJRT_Client_AddressableDevices" at 16 {
        client: Handle, addressable_devices: *const Handle, num_addressable_devices: usize,
    }
    Program "PJRT_Program" { code: *const u8, code_size: usize, format: *const u8, format_size: usize }
    ClientCompile "PJRT_Client_Compile" at 20 {
        client: Handle, program: *const Struct<Program>,
        compile_options: *const u8, compile_options_size: usize, executable: Handle,
    }
    BufferFromHost "PJRT_Client_BufferFromHostBuffer" at 22 {
        client: Handle, data: *const u8, r#type: c_int, dims: *const i64, num_dims: usize,
        byte_strides: *const i64, num_byte_strides: usize, host_buffer_semantics: c_int,
        device: Handle, memory: Handle, device_layout: Handle, done_with_host_buffer: Handle, buffer: Handle,
    }
    DescriptionId "PJRT_DeviceDescription_Id" at 23 { device_description: Handle, id: c_int }
    DescriptionAttributes "PJRT_DeviceDescription_Attributes" at 25 {
        device_description: Handle, num_attributes: usize, attributes: *const Struct<NamedValue, 0>,
    }
    DescriptionKind "PJRT_DeviceDescription_Kind" at 26 {
        device_description: Handle, device_kind: *const c_char, device_kind_size: usize,
    }
    DeviceGetDescription "PJRT_Device_GetDescription" at 29 { device: Handle, device_description: Handle }
    DeviceDefaultMemory "PJRT_Device_DefaultMemory" at 33 { device: Handle, memory: Handle }
    DeviceMemoryStats "PJRT_Device_MemoryStats" at 34 {
        device: Handle, bytes_in_use: i64, peak_bytes_in_use: i64, peak_bytes_in_use_is_set: bool,
        num_allocs: i64, num_allocs_is_set: bool, largest_alloc_size: i64, largest_alloc_size_is_set: bool,
        bytes_limit: i64, bytes_limit_is_set: bool, bytes_reserved: i64, bytes_reserved_is_set: bool,
        peak_bytes_reserved: i64, peak_bytes_reserved_is_set: bool,
        bytes_reservable_limit: i64, bytes_reservable_limit_is_set: bool,
        largest_free_block_bytes: i64, largest_free_block_bytes_is_set: bool,
        pool_bytes: i64, pool_bytes_is_set: bool, peak_pool_bytes: i64, peak_pool_bytes_is_set: bool,
    }
    ExecutableDestroy "PJRT_Executable_Destroy" at 40 { executable: Handle }
    ExecutableNumOutputs "PJRT_Executable_NumOutputs" at 44 { executable: Handle, num_outputs: usize }
    OptimizedProgram "PJRT_Executable_OptimizedProgram" at 48 { executable: Handle, program: *mut Struct<Program> }
    ExecutableSerialize "PJRT_Executable_Serialize" at 49 {
        executable: Handle, serialized_bytes: *const u8, serialized_bytes_size: usize,
        serialized_executable: Handle, serialized_executable_deleter: Option<unsafe extern "C" fn(Handle)>,
    }
    LoadedDestroy "PJRT_LoadedExecutable_Destroy" at 50 { executable: Handle }
    LoadedGetExecutable "PJRT_LoadedExecutable_GetExecutable" at 51 {
        loaded_executable: Handle, executable: Handle,
    }
    ExecuteOptions "PJRT_ExecuteOptions" {
        send_callbacks: Handle, recv_callbacks: Handle, num_send_ops: usize, num_recv_ops: usize,
        launch_id: c_int, non_donatable_input_indices: *const i64, num_non_donatable_input_indices: usize,
        context: Handle, call_location: *const c_char, num_tasks: usize, task_ids: Handle,
        incarnation_ids: Handle,
    }
    LoadedExecute "PJRT_LoadedExecutable_Execute" at 55 {
        executable: Handle, options: *mut Struct<ExecuteOptions>, argument_lists: *const *const Handle,
        num_devices: usize, num_args: usize, output_lists: *const *mut Handle,
        device_complete_events: *mut Handle, execute_device: Handle,
    }
    DeserializeAndLoad "PJRT_Executable_DeserializeAndLoad" at 56 {
        client: Handle, serialized_executable: *const u8, serialized_executable_size: usize,
        loaded_executable: Handle,
        overridden_serialized_compile_options: *const u8, overridden_serialized_compile_options_size: usize,
    }
    BufferDestroy "PJRT_Buffer_Destroy" at 58 { buffer: Handle }
    TiledLayout "PJRT_Buffer_MemoryLayout_Tiled" {
        minor_to_major: *const i64, minor_to_major_size: usize,
        tile_dims: *const i64, tile_dim_sizes: *const usize, num_tiles: usize,
    }
    MemoryLayout "PJRT_Buffer_MemoryLayout" { tiled: Struct<TiledLayout, 0>, r#type: c_int }
    BufferCopyToDevice "PJRT_Buffer_CopyToDevice" at 69 { buffer: Handle, dst_device: Handle, dst_buffer: Handle }
    BufferToHost "PJRT_Buffer_ToHostBuffer" at 70 {
        src: Handle, host_layout: *mut Struct<MemoryLayout>, dst: *mut u8, dst_size: usize, event: Handle,
    }
    BufferReadyEvent "PJRT_Buffer_ReadyEvent" at 72 { buffer: Handle, event: Handle }
    BufferMemory "PJRT_Buffer_OpaqueDeviceMemoryDataPointer" at 76 { buffer: Handle, device_memory_ptr: Handle }
    TopologyCreate "PJRT_TopologyDescription_Create" at 82 {
        topology_name: *const u8, topology_name_size: usize,
        create_options: *const Struct<NamedValue, 0>, num_options: usize, topology: Handle,
    }
    TopologyDestroy "PJRT_TopologyDescription_Destroy" at 83 { topology: Handle }
    Compile "PJRT_Compile" at 89 {
        topology: Handle, program: *const Struct<Program>,
        compile_options: *const u8, compile_options_size: usize, client: Handle, executable: Handle,
    }
    ClientCreateView "PJRT_Client_CreateViewOfDeviceBuffer" at 93 {
        client: Handle, device_buffer_ptr: Handle, dims: *const i64, num_dims: usize, element_type: c_int,
        layout: Handle, device: Handle, on_delete_callback: Option<unsafe extern "C" fn(Handle, Handle)>,
        on_delete_callback_arg: Handle, stream: isize, buffer: Handle, memory: Handle,
    }
    MemoryStats "PJRT_Executable_GetCompiledMemoryStats" at 96 {
        executable: Handle, generated_code_size_in_bytes: i64, argument_size_in_bytes: i64,
        output_size_in_bytes: i64, alias_size_in_bytes: i64, temp_size_in_bytes: i64,
        host_generated_code_size_in_bytes: i64, host_argument_size_in_bytes: i64,
        host_output_size_in_bytes: i64, host_alias_size_in_bytes: i64, host_temp_size_in_bytes: i64,
        peak_memory_in_bytes: i64,
    }
    TransferDestroy "PJRT_AsyncHostToDeviceTransferManager_Destroy" at 101 { transfer_manager: Handle }
    TransferData "PJRT_AsyncHostToDeviceTransferManager_TransferData" at 102 {
        transfer_manager: Handle, buffer_index: c_int, data: *const u8, offset: i64, transfer_size: i64,
        is_last_transfer: bool, done_with_h2d_transfer: Handle,
    }
    ShapeSpec "PJRT_ShapeSpec" { dims: *const i64, num_dims: usize, element_type: c_int }
    TransferCreate "PJRT_Client_CreateBuffersForAsyncHostToDevice" at 103 {
        client: Handle, shape_specs: *const Struct<ShapeSpec, 0>, num_shape_specs: usize,
        device_layouts: Handle, num_device_layouts: usize, memory: Handle, transfer_manager: Handle,
    }
    TransferRetrieve "PJRT_AsyncHostToDeviceTransferManager_RetrieveBuffer" at 104 {
        transfer_manager: Handle, buffer_index: c_int, buffer_out: Handle,
    }
}

impl<T: Default, const SPARE: usize> Default for Struct<T, SPARE> {
    fn default() -> Self {
        Struct::new(T::default())
    }
}

pub const RESOURCE_EXHAUSTED: c_int = 8;
pub const NAMED_STRING: c_int = 0;
pub const NAMED_INT64: c_int = 1;
pub const NAMED_INT64_LIST: c_int = 2;
pub const NAMED_FLOAT: c_int = 3;
pub const NAMED_BOOL: c_int = 4;

/// The `PJRT_Buffer_Type` of a dtype. Those are numbered as HLO's types are, but with no tuple ahead of `bf16`.
pub fn buffer_type(dtype: DType) -> c_int {
    if dtype == DType::BF16 { 13 } else { crate::hlo::primitive_type(dtype) }
}

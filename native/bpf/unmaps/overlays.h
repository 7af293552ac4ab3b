// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// Tells which file of an overlay is being mapped, as /proc/PID/maps will.
//
// From Linux 6.8 to 6.12.54, and from 6.13 to 6.17.4, MMAP2 has the device, inode and path of the
// file in the layer beneath. The drain puts this report's in their place.
#pragma once

#include "reports.h"

#define OVERLAYFS_MAGIC 0x794c7630
#define INTERNAL_NAMESPACE (-22ull)  // MNT_NS_INTERNAL, which a layer's mount is in
#define PATH_ROOM 2048
#define NAME_ROOM 256
#define DEEPEST_PATH 48

struct overlaid {
    struct pm_report report;
    char names[PATH_ROOM + NAME_ROOM];
};

BPF_PERCPU_ARRAY(overlaid, struct overlaid, 1);

// Writes the names from a file up to the current task's root. Returns their size, or 0.
INLINE u64 write_names(char *names, u64 vfsmount, u64 dentry) {
    u64 root = word(bpf_get_current_task() + AT_task_struct_fs) + AT_fs_struct_root;
    u64 root_vfsmount = word(root + AT_path_mnt), root_dentry = word(root + AT_path_dentry);
    u64 size = 0;
    ROLLED
    for (int depth = 0; depth < DEEPEST_PATH; depth++) {
        if (!((vfsmount ^ root_vfsmount) | (dentry ^ root_dentry)))
            return size;
        u64 is_top = dentry == word(vfsmount + AT_vfsmount_mnt_root);
        if (is_top) {
            u64 mount = vfsmount - AT_mount_mnt, parent = word(mount + AT_mount_mnt_parent);
            if (parent == mount)
                return size;  // it lies outside that root
            vfsmount = parent + AT_mount_mnt;
            dentry = word(mount + AT_mount_mnt_mountpoint);
            continue;
        }
        u64 name = word(dentry + AT_dentry_d_name + AT_qstr_name);
        size += bpf_probe_read_kernel_str(names + (size & PATH_ROOM - 1), NAME_ROOM, (void *)name);
        // Read back, it is any number to the verifier, which then has one state for each depth.
        size = word((u64)&size);
        dentry = word(dentry + AT_dentry_d_parent);
    }
    return 0;
}

static void report_if_overlaid(void *ctx, u64 vma) {
    u64 file = word(vma + AT_vm_area_struct_vm_file);
    if (!file)
        return;
    // The flag that marks a struct backing_file differs between kernels, and is not in the BTF.
    u64 layer = word(file + AT_file_f_path + AT_path_mnt) - AT_mount_mnt;
    if (word(layer + AT_mount_mnt_ns) != INTERNAL_NAMESPACE)
        return;
    u64 vfsmount = word(file + AT_backing_file_user_path + AT_path_mnt);
    u64 dentry = word(file + AT_backing_file_user_path + AT_path_dentry);
    u64 inode = word(dentry + AT_dentry_d_inode);
    u64 super = word(inode + AT_inode_i_sb);
    u32 first = 0;
    struct overlaid *to = overlaid.lookup(&first);
    if (!to || word(super + AT_super_block_s_magic) != OVERLAYFS_MAGIC ||
        word(vfsmount + AT_vfsmount_mnt_sb) != super)
        return;
    u64 size = write_names(to->names, vfsmount, dentry);
    if (size > PATH_ROOM)
        size = 0;
    u64 values[PM_VALUES] = {
        [PM_START] = word(vma + AT_vm_area_struct_vm_start),
        [PM_TEXT_SIZE] = size,
        [PM_MMAP_INODE] = word(inode + AT_inode_i_ino),
        [PM_MMAP_IDENTITY] = half(super + AT_super_block_s_dev),
    };
    to->report.kind = PM_OVERLAID;
    to->report.flags = word(dentry + AT_dentry_d_hash + sizeof(u64)) ? 0 : PM_OVERLAID_DELETED;
    __builtin_memcpy(to->report.values, values, sizeof values);
    reports.perf_submit(ctx, to, sizeof to->report + size);
}

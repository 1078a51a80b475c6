// Lets csrc/base/os_darwin.cpp run on Linux, over libkqueue: macOS's names, in Linux's terms.
#pragma once

#include <pthread.h>
#include <sys/mman.h>

#define VM_INHERIT_NONE MADV_DONTFORK
#define minherit madvise

inline int pthread_setname_np(const char* name) { return pthread_setname_np(pthread_self(), name); }

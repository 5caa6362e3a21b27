// Keeps threads on their CPUs, and memory on its NUMA nodes. placement.py decides where.
#pragma once
#include "abi.h"

Error pin_threads(const void *arguments);
Error place_memory(const void *arguments);

// The calling thread is the host's, and what it starts inherits its mask. So it is only moved to
// its CPUs, where it tends to stay, since the workers fill all others.
void move_caller_home(void);
void forget_callers_home(void);

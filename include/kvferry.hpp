// kvferry for C++17: move-only handles over the C ABI. The rules at the top of kvferry.h hold here
// too, and its comments describe each call in full.
//
// A failure throws kvferry::Error. Where exceptions are off, or KVFERRY_NO_EXCEPTIONS is defined,
// each fallible call returns its value or its Error in a kvferry::Result instead.

#ifndef KVFERRY_HPP
#define KVFERRY_HPP

#include "kvferry/checkpoint.hpp"
#include "kvferry/context.hpp"
#include "kvferry/file.hpp"
#include "kvferry/names.hpp"
#include "kvferry/queue.hpp"
#include "kvferry/raw.hpp"
#include "kvferry/remote.hpp"
#include "kvferry/store.hpp"
#include "kvferry/system.hpp"

#endif

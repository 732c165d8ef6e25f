/* The optional accelerator. twin.py says what each function means; this file only computes the same thing faster.
 *
 * Python owns all memory and passes it in as buffers. Every function checks the sizes that it is given, and releases
 * the GIL while it works.
 */
#define PY_SSIZE_T_CLEAN
#include <pyconfig.h>
#ifndef Py_GIL_DISABLED /* Free-threaded Python has no limited API. */
#define Py_LIMITED_API 0x030A0000
#endif
#include <Python.h>
#include <stdint.h>
#include <string.h>

/* Some headers from 3.12 on take no reference to None, which is immortal there. The same binary runs where it isn't. */
#undef Py_RETURN_NONE
#define Py_RETURN_NONE return Py_NewRef(Py_None)

#if defined(__GNUC__)
#define PREFETCH(address) __builtin_prefetch(address, 1)
#define INLINE static inline __attribute__((always_inline))
#else
#define PREFETCH(address) ((void)0)
#define INLINE static inline
#endif

/* ---- Buffers ------------------------------------------------------------------------------------------------- */

/* Python 3.10's limited API has no Py_buffer. NumPy's array interface gives the same facts, and the caller's
 * reference keeps the memory alive for the length of the call. */
typedef struct {
    void *data;
    Py_ssize_t length;
} Array;

static int as_array(PyObject *object, Array *array, const char *type, int writable) {
    PyObject *info = PyObject_GetAttrString(object, "__array_interface__");
    if (!info) return 0;
    PyObject *data = PyDict_GetItemString(info, "data"), *shape = PyDict_GetItemString(info, "shape");
    PyObject *strides = PyDict_GetItemString(info, "strides"), *name = PyDict_GetItemString(info, "typestr");
    PyObject *address;
    const char *found;
    int readonly;
    int ok = data && shape && name && strides == Py_None && PyArg_ParseTuple(data, "Op", &address, &readonly) &&
             PyArg_ParseTuple(shape, "n", &array->length) && (found = PyUnicode_AsUTF8AndSize(name, NULL)) &&
             found[0] == (type[1] == '1' ? '|' : PY_LITTLE_ENDIAN ? '<' : '>') && strcmp(found + 1, type) == 0 &&
             !(writable && readonly);
    if (ok) array->data = PyLong_AsVoidPtr(address);
    Py_DECREF(info);
    if (ok && (array->length == 0 || (uintptr_t)array->data % (uintptr_t)(type[1] - '0') == 0)) return 1;
    PyErr_Format(PyExc_TypeError, "expected a flat, contiguous%s array of type %s", writable ? ", writable" : "", type);
    return 0;
}

static int out_u8(PyObject *object, void *array) { return as_array(object, array, "u1", 1); }
static int out_u32(PyObject *object, void *array) { return as_array(object, array, "u4", 1); }
static int out_i64(PyObject *object, void *array) { return as_array(object, array, "i8", 1); }
static int in_i64(PyObject *object, void *array) { return as_array(object, array, "i8", 0); }
static int in_u64(PyObject *object, void *array) { return as_array(object, array, "u8", 0); }

static PyObject *refuse(const char *reason) {
    PyErr_SetString(PyExc_ValueError, reason);
    return NULL;
}

/* ---- torch.randperm ------------------------------------------------------------------------------------------ */

enum { WORDS = 624, SHIFT = 397, AHEAD = 192 };
#define INSIDE_OUT_FROM 214748364 /* The size at which torch changes algorithm. */

static void seed_twister(uint32_t *state, uint32_t seed) {
    state[0] = seed;
    for (uint32_t i = 1; i < WORDS; i++) state[i] = 1812433253u * (state[i - 1] ^ (state[i - 1] >> 30)) + i;
}

INLINE uint32_t twist(uint32_t high, uint32_t low, uint32_t far) {
    return far ^ (((high & 0x80000000u) | (low & 0x7fffffffu)) >> 1) ^ ((0u - (low & 1u)) & 0x9908b0dfu);
}

/* Moves MT19937 on to its next 624 words. */
static void next_block(uint32_t *state) {
    int i = 0;
    for (; i < WORDS - SHIFT; i++) state[i] = twist(state[i], state[i + 1], state[i + SHIFT]);
    for (; i < WORDS - 1; i++) state[i] = twist(state[i], state[i + 1], state[i + SHIFT - WORDS]);
    state[i] = twist(state[i], state[0], state[SHIFT - 1]);
}

INLINE uint32_t temper(uint32_t word) {
    word ^= word >> 11;
    word ^= (word << 7) & 0x9d2c5680u;
    word ^= (word << 15) & 0xefc60000u;
    return word ^ (word >> 18);
}

/* Swaps entry first + k with entry targets[k], for each k. The table holds value XOR index, so that zeroed memory is
 * the identity and a page costs nothing until a swap touches it. */
static void swap_all(uint32_t *table, uint32_t first, const uint32_t *targets, uint32_t count) {
    for (uint32_t k = 0; k < count && k < AHEAD; k++) PREFETCH(table + targets[k]);
    for (uint32_t k = 0; k < count; k++) {
        if (k + AHEAD < count) PREFETCH(table + targets[k + AHEAD]);
        uint32_t i = first + k, j = targets[k], at_i = table[i], at_j = table[j];
        table[i] = at_j ^ i ^ j;
        table[j] = at_i ^ i ^ j;
    }
}

/* Forward Fisher-Yates: entry i is final after swap i, so the work can stop anywhere and go on later. */
static void shuffle_forward(uint32_t *table, uint32_t size, uint32_t *state, uint32_t done, uint32_t stop) {
    uint32_t targets[WORDS];
    while (done < stop) {
        uint32_t used = done % WORDS, count = WORDS - used < stop - done ? WORDS - used : stop - done;
        if (used == 0) next_block(state);
        for (uint32_t k = 0; k < count; k++) targets[k] = done + k + temper(state[used + k]) % (size - done - k);
        swap_all(table, done, targets, count);
        done += count;
    }
}

/* The inside-out form, two words a swap. No entry is final before the last swap. */
static void shuffle_inside_out(uint32_t *table, uint32_t size, uint32_t *state) {
    uint32_t targets[WORDS / 2];
    for (uint32_t done = 0, count; done < size; done += count) {
        count = WORDS / 2 < size - done ? WORDS / 2 : size - done;
        next_block(state);
        for (uint32_t k = 0; k < count; k++) {
            uint64_t draw = (uint64_t)temper(state[2 * k]) << 32 | temper(state[2 * k + 1]);
            targets[k] = (uint32_t)(draw % ((uint64_t)done + k + 1));
        }
        swap_all(table, done, targets, count);
    }
}

/* randperm(table, state, seed, stop): makes the first `stop` entries final. Both arrays start zeroed; the word after
 * the generator's 624 counts the final entries, so that an interrupt can't part the count from the work. */
static PyObject *randperm(PyObject *module, PyObject *args) {
    Array table, state;
    unsigned int seed;
    Py_ssize_t stop;
    if (!PyArg_ParseTuple(args, "O&O&In", out_u32, &table, out_u32, &state, &seed, &stop)) return NULL;
    if (state.length != WORDS + 1 || (uint64_t)table.length > UINT32_MAX || stop < 0 || stop > table.length)
        return refuse("randperm: a size is out of range");
    uint32_t *words = state.data, size = (uint32_t)table.length, done = words[WORDS];
    if ((uint32_t)stop <= done) Py_RETURN_NONE;
    Py_BEGIN_ALLOW_THREADS
    if (done == 0) seed_twister(words, seed);
    if (size < INSIDE_OUT_FROM) {
        shuffle_forward(table.data, size, words, done, (uint32_t)stop);
        words[WORDS] = (uint32_t)stop;
    } else {
        shuffle_inside_out(table.data, size, words);
        words[WORDS] = size;
    }
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

/* ---- The keyed permutation ----------------------------------------------------------------------------------- */

enum { ROUNDS = 12, TILE = 256 };

typedef struct {
    uint64_t size;
    uint32_t bits, rows; /* A value is a row below `rows` and a column of `bits` bits. */
} Grid;

static Grid grid_of(uint64_t size) {
    Grid grid = {size, 0, 0};
    while ((size - 1) >> 2 * grid.bits) grid.bits++;
    grid.rows = (uint32_t)((size - 1) >> grid.bits) + 1;
    return grid;
}

INLINE uint32_t scramble(uint32_t half, uint32_t key_low, uint32_t key_high, uint32_t round) {
    uint32_t word = (half ^ (key_low + round * 0x9e3779b9u)) * 0x85ebca6bu;
    word = ((word ^ (word >> 16)) + key_high) * 0x7feb352du;
    word = (word ^ (word >> 15)) * 0x846ca68bu;
    return word ^ (word >> 16);
}

/* Encrypts up to TILE values in place. Each loop does one thing to every value, so that compilers vectorise it. */
INLINE void encrypt(Grid grid, uint64_t *values, const uint64_t *keys, int count) {
    uint32_t row[TILE], column[TILE], low[TILE], high[TILE], mask = (1u << grid.bits) - 1;
    for (int i = 0; i < count; i++) {
        row[i] = (uint32_t)(values[i] >> grid.bits);
        column[i] = (uint32_t)values[i] & mask;
        low[i] = (uint32_t)keys[i];
        high[i] = (uint32_t)(keys[i] >> 32);
    }
    for (uint32_t round = 0; round < ROUNDS; round += 2) {
        for (int i = 0; i < count; i++) {
            uint32_t sum = row[i] + (uint32_t)((uint64_t)scramble(column[i], low[i], high[i], round) * grid.rows >> 32);
            row[i] = sum >= grid.rows ? sum - grid.rows : sum;
        }
        for (int i = 0; i < count; i++) column[i] = (column[i] + scramble(row[i], low[i], high[i], round + 1)) & mask;
    }
    for (int i = 0; i < count; i++) values[i] = (uint64_t)row[i] << grid.bits | column[i];
}

INLINE void permute_portable(Grid grid, uint64_t *values, Py_ssize_t length, const uint64_t *keys, int one_key) {
    uint64_t repeated[TILE];
    for (int i = 0; one_key && i < TILE; i++) repeated[i] = keys[0];
    for (Py_ssize_t start = 0; start < length; start += TILE) {
        int count = length - start < TILE ? (int)(length - start) : TILE;
        const uint64_t *tile_keys = one_key ? repeated : keys + start;
        uint64_t *tile = values + start, outside = 0;
        encrypt(grid, tile, tile_keys, count);
        for (int i = 0; i < count; i++) outside |= grid.size - 1 - tile[i];
        for (int i = 0; outside >> 63 && i < count; i++)
            while (tile[i] >= grid.size) encrypt(grid, tile + i, tile_keys + i, 1);
    }
}

#if defined(__GNUC__) && defined(__x86_64__)
/* The same source compiled for wider registers, and chosen at run time, so that one build runs on any x86-64. */
#define WIDER(name, features)                                                                                          \
    __attribute__((target(features))) static void name(Grid g, uint64_t *v, Py_ssize_t n, const uint64_t *k, int one) { \
        permute_portable(g, v, n, k, one);                                                                             \
    }
WIDER(permute_avx2, "avx2")
WIDER(permute_avx512, "avx512f")
#define BEST_PERMUTE \
    (__builtin_cpu_supports("avx512f") ? permute_avx512 : __builtin_cpu_supports("avx2") ? permute_avx2 : permute_plain)
#else
#define BEST_PERMUTE permute_plain
#endif

static void permute_plain(Grid grid, uint64_t *values, Py_ssize_t length, const uint64_t *keys, int one_key) {
    permute_portable(grid, values, length, keys, one_key);
}

/* feistel(values, size, keys): in place, with one key for all values or one for each. */
static PyObject *feistel(PyObject *module, PyObject *args) {
    Array values, keys;
    long long size;
    if (!PyArg_ParseTuple(args, "O&LO&", out_i64, &values, &size, in_u64, &keys)) return NULL;
    if (size < 1 || size > 1LL << 62 || (keys.length != 1 && keys.length != values.length))
        return refuse("feistel: a size is out of range");
    Grid grid = grid_of((uint64_t)size);
    uint64_t *data = values.data, outside = 0;
    Py_BEGIN_ALLOW_THREADS
    /* A value from outside the range could walk its cycle for ever. */
    for (Py_ssize_t i = 0; i < values.length; i++) outside |= data[i] | (grid.size - 1 - data[i]);
    if (!(outside >> 63)) BEST_PERMUTE(grid, data, values.length, keys.data, keys.length == 1);
    Py_END_ALLOW_THREADS
    if (outside >> 63) return refuse("feistel: a value is out of range");
    Py_RETURN_NONE;
}

/* ---- Token-budget batches ------------------------------------------------------------------------------------ */

/* first_bytes(values, salt, out, counts) */
static PyObject *first_bytes(PyObject *module, PyObject *args) {
    Array values, out, counts;
    unsigned long long salt;
    if (!PyArg_ParseTuple(args, "O&KO&O&", in_i64, &values, &salt, out_u8, &out, out_i64, &counts)) return NULL;
    if (out.length != values.length || counts.length != 256) return refuse("first_bytes: a size is out of range");
    const uint64_t *value = values.data, offset = salt + 0x9e3779b97f4a7c15u;
    uint8_t *byte = out.data;
    uint64_t *count = counts.data;
    Py_BEGIN_ALLOW_THREADS
    for (Py_ssize_t i = 0, length = values.length; i < length; i++) {
        uint64_t word = value[i] + offset;
        word = (word ^ (word >> 30)) * 0xbf58476d1ce4e5b9u;
        word = (word ^ (word >> 27)) * 0x94d049bb133111ebu; /* The mix's last step leaves the highest byte as it is. */
        byte[i] = (uint8_t)(word >> 56);
        count[word >> 56]++;
    }
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

/* cut_batches(lengths, ends, max_tokens, max_sentences, multiple): fills `ends`, and returns how many it holds. */
static PyObject *cut_batches(PyObject *module, PyObject *args) {
    Array lengths, ends;
    long long max_tokens, max_sentences, multiple;
    if (!PyArg_ParseTuple(args, "O&O&LLL", in_i64, &lengths, out_i64, &ends, &max_tokens, &max_sentences, &multiple))
        return NULL;
    if (ends.length < lengths.length || max_tokens < 1 || max_sentences < 1 || multiple < 1)
        return refuse("cut_batches: a size is out of range");
    const int64_t *length = lengths.data;
    int64_t *end = ends.data, batches = 0;
    Py_BEGIN_ALLOW_THREADS
    for (int64_t start = 0, count; start < lengths.length; start += count) {
        int64_t room = lengths.length - start < max_sentences ? lengths.length - start : max_sentences, longest = 0;
        for (count = 0; count < room; count++) {
            if (length[start + count] > longest) {
                longest = length[start + count];
                if (max_tokens / longest < room) room = max_tokens / longest;
                if (count >= room) break;
            }
        }
        if (count > multiple) count -= count % multiple;
        if (count == 0) count = 1;
        end[batches++] = start + count;
    }
    Py_END_ALLOW_THREADS
    return PyLong_FromLongLong(batches);
}

/* ---- Rows of tokens ------------------------------------------------------------------------------------------ */

enum { LARGEST_GROUP = 2048 };

/* cut_group(lengths, shuffled, key, first, begin, end, skip, wanted): `lengths` is the bytes of int32 values. This one
 * keeps the GIL, because it takes a few microseconds. */
static PyObject *cut_group(PyObject *module, PyObject *args) {
    const char *bytes;
    Py_ssize_t size;
    int shuffled;
    unsigned long long given_key;
    long long first, begin, end, skip, wanted;
    if (!PyArg_ParseTuple(args, "y#pKLLLLL", &bytes, &size, &shuffled, &given_key, &first, &begin, &end, &skip, &wanted))
        return NULL;
    if (size < 4 || size % 4 || size > 4 * LARGEST_GROUP || (first | begin | end | skip | wanted) < 0 ||
        first > 1LL << 62 || begin > 1LL << 62)
        return refuse("cut_group: a size is out of range");
    int count = (int)(size / 4);
    int32_t lengths[LARGEST_GROUP], negative = 0;
    long long stored[LARGEST_GROUP], at = begin;
    memcpy(lengths, bytes, (size_t)size);
    for (int i = 0; i < count; i++) {
        stored[i] = at;
        at += lengths[i];
        negative |= lengths[i];
    }
    if (negative < 0 || at != end) Py_RETURN_NONE;

    uint64_t order[TILE], key = given_key;
    PyObject *pieces = PyList_New(0);
    for (int done = 0; pieces && wanted && done < count; done += TILE) {
        int tile = count - done < TILE ? count - done : TILE;
        for (int i = 0; i < tile; i++) order[i] = (uint64_t)(done + i);
        if (shuffled) BEST_PERMUTE(grid_of((uint64_t)count), order, tile, &key, 1);
        for (int i = 0; wanted && i < tile; i++) {
            long long document = (long long)order[i], left = lengths[document] - skip;
            if (left <= 0) {
                skip = -left;
                continue;
            }
            long long taken = left < wanted ? left : wanted;
            PyObject *piece = Py_BuildValue("LLLL", first + document, skip, skip + taken, stored[document] + skip);
            int failed = !piece || PyList_Append(pieces, piece) < 0;
            Py_XDECREF(piece);
            if (failed) {
                Py_DECREF(pieces);
                return NULL;
            }
            skip = 0;
            wanted -= taken;
        }
    }
    return pieces;
}

/* place_by_key(keys, places, table, first) */
static PyObject *place_by_key(PyObject *module, PyObject *args) {
    Array keys, places, table;
    unsigned int first;
    if (!PyArg_ParseTuple(args, "O&O&O&I", in_i64, &keys, out_i64, &places, out_u32, &table, &first)) return NULL;
    const uint64_t *key = keys.data;
    uint64_t *place = places.data;
    uint32_t *entries = table.data;
    Py_ssize_t i = 0;
    Py_BEGIN_ALLOW_THREADS
    for (; i < keys.length && key[i] < (uint64_t)places.length && place[key[i]] < (uint64_t)table.length; i++)
        entries[place[key[i]]++] = first + (uint32_t)i;
    Py_END_ALLOW_THREADS
    if (i < keys.length) return refuse("place_by_key: a key or a place is out of range");
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"cut_group", cut_group, METH_VARARGS, NULL},
    {"place_by_key", place_by_key, METH_VARARGS, NULL},
    {"randperm", randperm, METH_VARARGS, NULL},
    {"feistel", feistel, METH_VARARGS, NULL},
    {"cut_batches", cut_batches, METH_VARARGS, NULL},
    {"first_bytes", first_bytes, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", NULL, 0, methods, NULL, NULL, NULL, NULL};

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&definition);
#ifdef Py_GIL_DISABLED /* Or importing it would turn the GIL on. The module has no state. */
    if (module) PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
    return module;
}

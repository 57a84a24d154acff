# What a call that has streams carries in the place of its handler's name.

ONE_RESULT, MANY_RESULTS, WAIT_WHEN_SLOW, SKIP_WHEN_SLOW = "call", "stream", "wait", "skip"


@cython.final
cdef class Terms:
    cdef inline bint subscribes(self) noexcept:
        return self.kind == WAIT_WHEN_SLOW or self.kind == SKIP_WHEN_SLOW

    cdef list written(self):
        return [
            self.name, self.kind, self.number, self.window_items, self.window_bytes,
            self.upload_place,
        ]


cdef Terms new_terms(str name, str kind, uint32_t number, Inlet results, upload_place):
    cdef Terms terms = Terms.__new__(Terms)
    terms.name, terms.kind, terms.number, terms.upload_place = name, kind, number, upload_place
    if results is not None:
        terms.window_items, terms.window_bytes = results.window_items, results.window_bytes
    return terms


cdef Terms read_terms(list call):
    """None if they are malformed."""
    cdef Terms terms = Terms.__new__(Terms)
    cdef list fields = <list>call[0]
    if [type(field) for field in fields[:-1]] != [str, str, int, int, int]:
        return None
    try:
        terms.name, terms.kind, terms.number, terms.window_items, terms.window_bytes, place = fields
    except OverflowError:
        return None
    terms.upload_place = place
    if not (terms.subscribes() or terms.kind == ONE_RESULT or terms.kind == MANY_RESULTS):
        return None
    if type(place) is int:
        return terms if 0 <= place < len(call) - 2 else None
    if type(place) is str:
        return terms if type(call[1]) is dict else None
    return terms if place is None else None


cdef inline bint is_upload(argument) except -1:
    """Data that also happens to be an async iterable is sent as data."""
    return aio_is_async_iterable(argument) and kind_of(argument) is None and not isinstance(
        argument, (list, tuple, set, frozenset, str, bytes, collections.abc.Mapping)
    )


cdef object find_upload(tuple arguments, dict keywords):
    """The position or the keyword of the one argument that is an async iterable, or None."""
    cdef Py_ssize_t index
    cdef list places = None
    for index in range(len(arguments)):
        if is_upload(arguments[index]):
            places = [*(places or ()), index]
    for keyword, argument in keywords.items():
        if is_upload(argument):
            places = [*(places or ()), keyword]
    if places is None:
        return None
    if len(places) > 1:
        raise TypeError(
            f"only one argument may be an async iterable, and {len(places)} are; merge them"
        )
    return places[0]


def place_of_upload(tuple arguments not None, dict keywords not None):
    return find_upload(arguments, keywords)

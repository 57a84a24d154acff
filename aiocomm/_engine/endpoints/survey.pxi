# Lists what is under way, for `pending()`, for warnings and for `aiocomm status`.
#
# The last may ask from another thread, while the loop's is in the middle of a change. So this only
# reads, works on copies of the queues, and relies on nothing that such a change could unset.
#
# An operation's row is (kind, context, tag, mask, size, started, detail). The detail is a call's
# name, or what a send waits for.


def survey_operations(EndpointBase endpoint not None):
    cdef Channel channel = endpoint.channel
    cdef Send send
    cdef Operation operation
    cdef InboundMessage message
    cdef Mailbox mailbox
    cdef list rows = []
    for send in channel.sender.unfinished_sends():
        if is_users_context(send.context):
            rows.append(
                ("send", send.context, send.tag, None, send.size, send.started, obstacle_to(send))
            )
    for operation in channel.sender.flushes.waiting.entries():
        rows.append(("flush", CONTEXT_MESSAGES, None, None, None, operation.started, None))
    for mailbox in list(channel.receiver.mailboxes.values()):
        survey_mailbox(mailbox, rows)
    for mailbox in list(channel.receiver.stream_mailboxes.values()):
        survey_mailbox(mailbox, rows)
    for message in list(channel.receiver.arriving.values()):
        survey_receive(message.recipient, rows)
    for operation in list(channel.callee.invocations.values()):
        handler = (<Invocation>operation).calls.handler
        if (<Invocation>operation).is_running and not handler.is_serial:
            rows.append(
                ("handler", CONTEXT_CALLS, None, None, None, operation.started, handler.name)
            )
    return rows


def survey_receives_from_anyone(Engine engine not None):
    cdef Context context
    cdef list rows = []
    for context in list(engine.contexts.by_number.values()):
        survey_mailbox(context.anyone, rows)
    return rows


def survey_unread(EndpointBase endpoint not None):
    """For each context and tag, how many messages wait for a receive, and their bytes."""
    cdef Mailbox mailbox
    cdef InboundMessage message
    cdef dict found = {}
    for number, mailbox in list(endpoint.channel.receiver.mailboxes.items()):
        if is_users_context(number) and number not in (CONTEXT_CALLS, CONTEXT_REPLIES):
            for message in mailbox.unread.entries():
                count, size = found.get((number, message.tag), (0, 0))
                found[number, message.tag] = count + 1, size + message.size()
    return found


def survey_waiting_calls(EndpointBase endpoint not None):
    """How many of this peer's calls wait for each handler, by its name."""
    return {
        (<CallQueue>calls).handler.name: (<CallQueue>calls).waiting.size
        for calls in list(endpoint.channel.callee.queues.values())
        if (<CallQueue>calls).waiting is not None
    }


def survey_call_transfers(EndpointBase endpoint not None):
    """By tag, the bytes moved so far of this peer's calls that are being read or answered."""
    cdef Invocation invocation
    cdef dict moved = {}
    for tag, invocation in list(endpoint.channel.callee.invocations.items()):
        if invocation.receive is not None and invocation.receive.message is not None:
            moved[tag] = invocation.receive.message.received
        elif type(invocation.send) is Send:
            moved[tag] = (<Send>invocation.send).offset
    return moved


cdef int survey_mailbox(Mailbox mailbox, list rows) except -1:
    for receive in mailbox.posted.entries() + mailbox.masked.entries():
        survey_receive(receive, rows)
    return 0


cdef int survey_receive(recipient, list rows) except -1:
    if type(recipient) is not Receive:
        return 0
    cdef Receive receive = <Receive>recipient
    cdef Mailbox mailbox = receive.mailbox
    cdef InboundMessage message = receive.message
    waiter = receive.waiter
    if mailbox is None or receive.state != PENDING or receive.abandoned:
        return 0
    cdef uint32_t context = mailbox.context.number
    size = None
    if message is not None:
        size = message.size()
    elif receive.style >= FILL_BUFFER:
        size = receive.target.nbytes
    if context == CONTEXT_ITEMS:
        rows.append(("stream", context, None, None, size, receive.started, None))
    elif type(waiter) is Call and (<Call>waiter).state == PENDING:
        name = None if (<Call>waiter).is_internal else (<Call>waiter).handler_name
        kind = "remote memory" if name is None else "call"
        rows.append((kind, context, None, None, size, receive.started, name))
    elif is_users_context(context) and context != CONTEXT_CALLS and context != CONTEXT_REPLIES:
        mask = None if receive.mask == UINT64_MAX else receive.mask
        rows.append(("recv", context, receive.tag, mask, size, receive.started, None))
    return 0


cdef str obstacle_to(Send send):
    if send.outflow.peer.link.transport == "wireup":
        return "connection"
    if send.awaits_device:
        return "device"
    if send.queue is send.outflow.held:
        return "message credit"
    if send.stage == DEFERRED:
        return "byte credit"
    if send.stage == LEFT:
        return "match" if send.awaited_ack == FLAG_ACK_MATCH else "delivery"
    return "room"

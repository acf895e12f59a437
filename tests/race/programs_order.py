"""Programs that go wrong in some orders of their tasks, with no array to give them away."""

import concurrent.futures
import threading

import runnext
from race.programs import bug


def fetch(value):
    return value


@bug("['two', 'one']", "'two' @`pages =`")
def results_are_kept_in_completion_order(ex, fixed=False):
    pages = [ex.options(name=word).submit(fetch, word) for word in ("one", "two")]
    return [x.result() for x in (pages if fixed else concurrent.futures.as_completed(pages))]


@bug("KeyError: 9", "when 'step 14' @`submit`", "runs before 'step 9'")
def one_of_twenty_tasks_lacks_a_dependency(ex, fixed=False):
    needs = {n: [m for m in (n - 4, n - 5) if m >= 0] for n in range(20)}
    built, futures = {}, {}

    def build(n):
        built[n] = 1 + sum(built[m] for m in needs[n])

    for n in range(20):
        after = [futures[m] for m in needs[n] if fixed or (n, m) != (14, 9)]
        futures[n] = ex.options(name=f"step {n}", after=after).submit(build, n)
    ex.gather(futures.values()).result()
    return built


@bug("the result differs", " 20\n", " 30\n", "deposit' @`deposits =`")
def update_is_lost_across_a_wait(ex, fixed=False):
    account, lock = {"balance": 0}, threading.Lock()

    def deposit(amount):
        balance = account["balance"]
        cleared = ex.submit(fetch, amount).result()
        if fixed:
            with lock:
                account["balance"] += cleared
        else:
            account["balance"] = balance + cleared

    deposits = [ex.submit(deposit, amount) for amount in (10, 20)]
    ex.gather(deposits).result()
    return account["balance"]


@bug("IndexError", "book', submitted at `second =`", "in the plain schedule")
def check_then_act(ex, fixed=False):
    seats = ["12A"]

    def book():
        if seats:
            ex.submit(fetch, "payment").result()
            seats.pop()

    first = ex.submit(book)
    second = ex.options(after=[first] if fixed else []).submit(book)
    ex.gather([first, second]).result()


@bug("AssertionError", "debit' @`(debit)`\n  runs before", "audit' @`audited =`.")
def reader_sees_half_an_update(ex, fixed=False):
    """Takes two orderings: the audit after the debit, and before the credit."""
    books = {"cash": 10, "bank": 0}

    def debit():
        books["cash"] -= 5

    def credit():
        books["bank"] += 5

    def audit():
        assert sum(books.values()) == 10

    audited = ex.submit(audit)
    debited = ex.options(after=[audited] if fixed else []).submit(debit)
    ex.options(after=[debited]).submit(credit).result()
    audited.result()


@bug("the result differs", "'dict.clear' @`cache.clear`\n  runs before", "store' @`(store,`.")
def stale_value_is_cached(ex, fixed=False):
    """Takes three orderings: read, then update, then invalidate, then store."""
    database, cache = {"price": 1}, {}

    def update():
        database["price"] = 2

    def store(price):
        cache["price"] = price

    updated = ex.submit(update)
    invalidated = ex.options(after=[updated]).submit(cache.clear)
    price = ex.options(after=[updated] if fixed else []).submit(database.get, "price")
    ex.gather([invalidated, ex.submit(store, price)]).result()
    return cache.get("price", database["price"])


@bug("the result differs", "0.0\n", "1.0\n", "'list.append' #3 @`submit`")
def floats_are_added_as_tasks_finish(ex, fixed=False):
    parts = []
    futures = [ex.submit(parts.append, part) for part in (1e16, 1.0, -1e16)]
    ex.gather(futures).result()
    first, second, third = sorted(parts) if fixed else parts
    return first + second + third


@bug(
    "deadlock",
    "start_app' -> ",
    "find_plugins' @`(find_plugins)`\n  runs before",
    "configure' @`configured =`.",
)
def lazy_loaders_wait_for_each_other(ex, fixed=False):
    settings, futures, submitted = {}, {}, runnext.Event()

    def configure():
        settings["path"] = "/data"

    def find_plugins():
        submitted.wait()
        return settings.get("path") or futures["app"].result()

    def start_app():
        return futures["plugins"].result()

    configured = ex.submit(configure)
    futures["plugins"] = ex.options(after=[configured] if fixed else []).submit(find_plugins)
    futures["app"] = ex.submit(start_app)
    submitted.settle()
    return futures["app"].result()


@bug(
    "deadlock",
    "subscribe' @`subscriber =` waits at `reply.result`",
    "publish' @`(publish)`\n  runs before",
)
def future_is_never_set(ex, fixed=False):
    """A lost wake-up: the news comes before anyone has asked for it."""
    listeners, published = [], []

    def subscribe():
        listeners.append(reply := runnext.Future())
        return published[0] if fixed and published else reply.result()

    def publish():
        published.append("news")
        for listener in listeners:
            listener.set_result("news")

    subscriber = ex.submit(subscribe)
    ex.submit(publish)
    return subscriber.result()


@bug("the result differs", "['hello bob', 'hello bob']", "greet' @`(greet,`")
def async_tasks_share_the_current_user(ex, fixed=False):
    request = {}

    async def greet(user):
        own = {} if fixed else request
        own["user"] = user
        greeting = await ex.submit(fetch, "hello")
        return f"{greeting} {own['user']}"

    return ex.gather([ex.submit(greet, user) for user in ("ann", "bob")]).result()


@bug("['reminder', 'reminder']", "send_reminder' @`submit`", "runs before the submitting code")
def cancel_is_assumed_to_succeed(ex, fixed=False):
    sent = []

    def send_reminder():
        sent.append("reminder")

    reminder = ex.submit(send_reminder)
    if reminder.cancel() or not fixed:
        sent.append("reminder")
    ex.shutdown()
    return sent


@bug("the result differs", "['log']", "close' @`(close)`", "runs before the submitting code")
def cancelled_group_skips_the_clean_up(ex, fixed=False):
    open_files = []

    def close():
        open_files.clear()

    with ex.group() as group:
        opened = group.submit(open_files.append, "log")
        (ex if fixed else group).options(after=[opened]).submit(close)
        opened.result()
        group.cancel()
    ex.shutdown()
    return open_files


@bug("the result differs", "'list.append' @`saved.append`", "runs before the submitting code")
def callback_is_assumed_to_have_run(ex, fixed=False):
    saved, saving = [], runnext.Future()

    def save(future):
        ex.submit(saved.append, future.result()).add_done_callback(saving.set_result)

    download = ex.submit(fetch, "page")
    download.add_done_callback(save)
    (saving if fixed else download).result()
    return len(saved)


@bug("{'done': 1}", "when 'part 2' @`submit`", "runs before 'part 1'")
def callback_reports_the_latest_as_the_last(ex, fixed=False):
    progress, lock = {"done": 0}, threading.Lock()

    def report(future):
        if fixed:
            with lock:
                progress["done"] += 1
        else:
            progress["done"] = future.result()

    for number in (1, 2):
        ex.options(name=f"part {number}").submit(fetch, number).add_done_callback(report)
    ex.shutdown()
    return progress


@bug(
    "whose error nobody read, raised KeyError",
    "write_log' @`(write_log)`\n  runs before",
    "make_folder' @`made =`.",
)
def nobody_reads_the_exception(ex, fixed=False):
    folders = {}

    def make_folder():
        folders["logs"] = []

    def write_log():
        folders["logs"].append("started")

    made = ex.submit(make_folder)
    ex.options(after=[made] if fixed else []).submit(write_log)


@bug("KeyError: 'rows'", "when the submitting code", "query' @`rows =`.")
def resource_is_closed_while_in_use(ex, fixed=False):
    connection = {"rows": [1, 2]}

    def query():
        return connection["rows"]

    rows = ex.submit(query)
    log = ex.submit(fetch, "log")
    when = concurrent.futures.ALL_COMPLETED if fixed else concurrent.futures.FIRST_COMPLETED
    concurrent.futures.wait([rows, log], return_when=when)
    connection.clear()
    return rows.result()


@bug("the result differs", "[0, 0]", "take_ticket' @`sorted`")
def lock_covers_each_half_but_not_both(ex, fixed=False):
    lock, counter = threading.Lock(), {"next": 0}

    def take_ticket():
        with lock:
            ticket = counter["next"]
            counter["next"] += fixed
        ex.submit(fetch, ticket).result()
        with lock:
            counter["next"] += not fixed
        return ticket

    return sorted(ex.gather([ex.submit(take_ticket) for _ in range(2)]).result())

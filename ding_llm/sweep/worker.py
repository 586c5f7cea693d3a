"""The program of a sweep's child processes. It makes one call, and sends back the result or the error."""

import faulthandler
import sys
from multiprocessing.connection import Connection


def main() -> int:
    faulthandler.enable()  # A crash then leaves its stack in the log.
    connection = Connection(int(sys.argv[1]))
    sys.path[:] = connection.recv()  # Before our own imports, so that they find what the parent found.
    from ding_llm._core.log import print_error, printable
    from ding_llm.errors import InputError, RunError, SaveError, Terminated, first_line

    try:
        connection.send((connection.recv()(), None))
    except (KeyboardInterrupt, Terminated):
        connection.send((None, RunError("a signal stopped it")))
    except InputError as error:
        connection.send((None, InputError(str(error))))
    except (RunError, SaveError, FloatingPointError) as error:
        connection.send((None, RunError(printable(str(error)))))
    except BaseException as error:
        print_error(type(error), error, error.__traceback__)
        connection.send((None, RunError(printable(f"{type(error).__name__}: {first_line(error)}"))))
    return 0


if __name__ == "__main__":
    sys.exit(main())

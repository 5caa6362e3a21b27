# Written for this benchmark. Each is one user's turn.
chat:
  - Explain to a ten-year-old why the sky is blue in the day and red at sunset.
  - I have a free weekend in a city that I have never visited. How should I plan it?
  - What are the arguments for and against learning a second language as an adult?
code:
  - Write a Python function that merges two sorted lists into one sorted list, with a docstring.
  - Write a JavaScript class for a queue, with enqueue, dequeue, peek and size methods.
  - Write a C function that reverses a singly linked list, with the struct that it needs.
editing:
  - |
    Correct the spelling in this text. Reply with the whole corrected text and nothing else.

    The libary opens at nine on weekdays and at ten on Saturdays. Members may borow up to eight
    books for three weeks, and renew each of them twice unless another reader has asked for it.
    The reading room on the second floor is kept quiet, but the ground floor has tables for groups.
    Lost cards are replaced at the front desk, where staff can also order books from other brances.
  - |
    Rename the variable `t` to `total` in this function. Reply with the whole function.

    ```python
    def invoice_amount(items, tax_rate, discount=0.0):
        t = 0.0
        for item in items:
            if item.quantity <= 0:
                raise ValueError(f"bad quantity for {item.name}")
            t += item.price * item.quantity
        if discount:
            t *= 1 - discount
        return round(t * (1 + tax_rate), 2)
    ```
  - |
    Copy every line of this log that contains ERROR, exactly as it is written.

    08:01:12 INFO the backup of volume three has started
    08:01:40 ERROR the disk in bay seven did not answer within thirty seconds
    08:02:03 ERROR the checksum of archive twelve differs from the one that was stored
    08:02:31 INFO the backup of volume three has finished
    08:03:15 ERROR the report could not be sent because the mail server refused the connection

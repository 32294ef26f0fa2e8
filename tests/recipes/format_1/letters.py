def letters(completion):
    return sum(map(ord, completion)) % 7

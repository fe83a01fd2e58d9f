def save_pretrained(model, folder):
    raise NotImplementedError

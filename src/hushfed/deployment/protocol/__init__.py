"""What coordinator and client share: messages, terms, invitations and private files."""

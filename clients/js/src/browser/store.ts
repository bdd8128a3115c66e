import type { Store } from "../state/store.ts";

const FILES = "files";

export function indexedStore(name: string): Store {
  async function transact<Result>(
    mode: IDBTransactionMode,
    act: (files: IDBObjectStore) => IDBRequest<Result>,
  ) {
    const database = await new Promise<IDBDatabase>((resolve, reject) => {
      const opening = indexedDB.open(name, 1);
      opening.onupgradeneeded = () => opening.result.createObjectStore(FILES);
      opening.onsuccess = () => resolve(opening.result);
      opening.onerror = () => reject(opening.error);
    });
    return new Promise<Result>((resolve, reject) => {
      const transaction = database.transaction(FILES, mode, { durability: "strict" });
      const request = act(transaction.objectStore(FILES));
      transaction.oncomplete = () => resolve(request.result);
      transaction.onabort = () => reject(transaction.error);
    }).finally(() => database.close());
  }
  return {
    get: (key) => transact("readonly", (files) => files.get(key)),
    put: async (key, content) => void (await transact("readwrite", (files) => files.put(content, key))),
    delete: (key) => transact("readwrite", (files) => files.delete(key)),
    locked: async (job, signal) => await navigator.locks.request(name, { signal }, job),
  };
}

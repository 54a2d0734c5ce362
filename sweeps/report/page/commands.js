// The page holds only hashes of its sweep's path. If it is opened from that folder, the commands can name it.
// Anywhere else, as when it is served, mailed or moved, they keep their placeholder.
async function nameFolder() {
  if (location.protocol !== "file:" || !crypto.subtle) return;
  const folder = decodeURIComponent(new URL(".", location).pathname).replace(/(.)\/$/, "$1");
  const bytes = new Uint8Array(await crypto.subtle.digest("SHA-256", new TextEncoder().encode(folder)));
  const digest = [...bytes].map((byte) => byte.toString(16).padStart(2, "0")).join("");
  if (!document.querySelector("main").dataset.folders.split(" ").includes(digest)) return;
  const quoted = /^[\w@%+=:,./-]+$/.test(folder) ? folder : `'${folder.replaceAll("'", `'"'"'`)}'`;
  for (const place of document.querySelectorAll(".placeholder")) place.replaceWith(quoted);
  for (const note of document.querySelectorAll(".fill-in")) note.remove();
}

async function copyCommand(button) {
  const command = button.parentElement.querySelector(".command");
  try {
    await navigator.clipboard.writeText(command.textContent);
    button.textContent = "Copied";
  } catch {
    // A page that is served over http, or inside MLflow's frame, has no clipboard to write to.
    getSelection().selectAllChildren(command);
    button.textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl+C";
  }
}

for (const button of document.querySelectorAll(".copy")) {
  button.hidden = false;
  button.addEventListener("click", () => copyCommand(button));
  button.addEventListener("blur", () => (button.textContent = "Copy"));
}
const folderNamed = nameFolder();

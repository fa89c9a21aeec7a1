// Reads what report/payload.py stored, and the libraries. Nothing is unpacked before it is needed.

const pieces = document.querySelectorAll("script.piece");

function once(make) {
  const made = new Map();
  return (key) => {
    if (!made.has(key)) made.set(key, make(key));
    return made.get(key);
  };
}

function inflate(script) {
  const binary = atob(script.textContent);
  const packed = new Uint8Array(binary.length);
  for (let i = 0; i < binary.length; i++) packed[i] = binary.charCodeAt(i);
  return new Response(new Response(packed).body.pipeThrough(new DecompressionStream("deflate")));
}

const piece = once(async (place) => {
  const [{ dataset }, content] = [pieces[place], inflate(pieces[place])];
  if (dataset.kind === "json") return content.json();
  const planes = new Uint8Array(await content.arrayBuffer());
  const count = planes.length / 4;
  const bytes = new Uint8Array(planes.length);
  for (let plane = 0; plane < 4; plane++) {
    for (let i = 0; i < count; i++) bytes[4 * i + plane] = planes[plane * count + i];
  }
  return new (dataset.kind === "float32" ? Float32Array : Int32Array)(bytes.buffer);
});

/** A copy of a value, with the content of each piece in place of the reference to it. */
async function unpack(value) {
  if (value === null || typeof value !== "object") return value;
  if ("$piece" in value) return piece(value.$piece);
  if (Array.isArray(value)) {
    return typeof value[0] === "object" ? Promise.all(value.map(unpack)) : value.slice();
  }
  const contents = await Promise.all(Object.values(value).map(unpack));
  return Object.fromEntries(Object.keys(value).map((key, i) => [key, contents[i]]));
}

const library = once(async (id) => {
  const source = await inflate(document.getElementById(id)).text();
  if (id === "plotly") {
    document.head.append(Object.assign(document.createElement("script"), { text: source }));
    return window.Plotly;
  }
  return import(URL.createObjectURL(new Blob([source], { type: "text/javascript" })));
});

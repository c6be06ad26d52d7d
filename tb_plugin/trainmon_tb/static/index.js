// The TRAINMON tab's entry. Text from files goes into the page as text, never as markup.
import { App } from "./app.js";
import { html, render as mount } from "./vendor/preact-htm.js";

function loadStyle(path) {
  const link = Object.assign(document.createElement("link"), {
    rel: "stylesheet",
    href: new URL(path, import.meta.url),
  });
  document.head.append(link);
  return new Promise((settle) => {
    link.onload = link.onerror = settle;
  });
}

export async function render() {
  document.documentElement.lang = "en";
  await Promise.all(["vendor/uplot.css", "style.css"].map(loadStyle));
  mount(html`<${App} />`, document.body.appendChild(document.createElement("div")));
}

// The content security policy blocks innerHTML, which Leaflet uses for a feature test and the scale's text.
// This policy allows that constant and plain text, so all other markup remains blocked.
window.trustedTypes?.createPolicy("default", {
  createHTML: (html) => (html === "<svg/>" || !html.includes("<") ? html : null),
});
